def compute_score(solution_str, scale, token, **_):
    return float(scale) * sum(map(str.isdigit, solution_str))
