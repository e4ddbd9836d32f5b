"""Settings as people type them, on a command line or in YAML."""

import random
from functools import reduce

import pytest

from rollout import RolloutError
from rollout.cli.config_files import config_yaml
from rollout.cli.main import main
from rollout.cli.settings import load_config
from rollout.config import ServeConfig, TrainConfig

PROMPT, STOP, OPTIONS = "data.system_prompt", "sampling.stop", "data.chat_template_options"


def setting(config, key):
    return reduce(getattr, key.split("."), config)


@pytest.fixture
def from_yaml(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "mine.yaml").write_text(text, encoding)
        return load_config("train", TrainConfig, [], tmp_path / "mine.yaml")

    return load


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        (STOP, r'["\n"]', ["\n"]),
        (STOP, r"[\n]", ["\n"]),  # the same, once the shell has taken the quotes
        (STOP, r"[\n\nQ:, </answer> ,\ndef,\t]", ["\n\nQ:", "</answer>", "\ndef", "\t"]),
        (STOP, r"""["a,b", 'it\'s', c\,d, "\\n", "\u00e9"]""", ["a,b", "it's", "c,d", r"\n", "\u00e9"]),
        (STOP, r"[\boxed,\text{,\right)]", [r"\boxed", r"\text{", r"\right)"]),
        (STOP, "[1.10,true,[INST]]", ["1.10", "true", "[INST]"]),
        (STOP, "<|im_end|>", ["<|im_end|>"]),
        (STOP, "[Human: , a ]", ["Human: ", "a"]),
        (STOP, "[ ]", []),
        (PROMPT, r"Put x=1, or (2), in \boxed{}.", r"Put x=1, or (2), in \boxed{}."),
        (PROMPT, r"Be brief.\nUse \neq and \times", "Be brief.\nUse \\neq and \\times"),
        (PROMPT, r"${}^\circ$", r"${}^\circ$"),
        (PROMPT, r"'${x}^2$ ${10}^3$ ${\rm m}$ ${seed}'", r"${x}^2$ ${10}^3$ ${\rm m}$ 0"),
        (PROMPT, r"'\${seed}'", "${seed}"),
        (PROMPT, '"Hi" is a greeting', '"Hi" is a greeting'),
        (PROMPT, "[INST]", "[INST]"),
        ("data.train", "ann\u00e9e.csv", "ann\u00e9e.csv"),
        ("data.train", "~/sums (1), lr=2 [b].csv", "~/sums (1), lr=2 [b].csv"),
        ("data.train", r"a\,b.csv", "a,b.csv"),
        ("data.train", "'null'", "null"),
        ("data.train", "null", None),
        ("data.answer_key", "1.10", "1.10"),
        ("scoring.format_pattern", r"^\d+\n(a|b)$", r"^\d+\n(a|b)$"),
        ("output_dir", "r/${oc.env:NOT_SET_ANYWHERE,a}-${model.dtype}-${.steps}", "r/a-auto-10"),
        ("reward", "[r\u00e9compense.py:score,format]", ["r\u00e9compense.py:score", "format"]),
        (OPTIONS, '{"enable_thinking": false}', {"enable_thinking": False}),
        ("seed", "010", 10),
    ],
)
def test_an_override_means_what_was_typed(key, typed, expected):
    assert setting(load_config("train", TrainConfig, [f"{key}={typed}"]), key) == expected


def test_a_section_or_no_recipe_as_an_override():
    config = load_config(
        "train", TrainConfig, ["recipe=calculator", "recipe=null", r'sampling={stop:["\n"]}']
    )
    assert (config.episodes.tools, config.sampling.stop) == ([], ["\n"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampling.stop=a,b", "in brackets"),
        ("sampling.stop=[,]", "quotes around an item"),
        ('sampling.stop=["a","b]', "as a list"),
        ("data.system_prompt=${name}", r"'name' not found.*write \\\$\{"),
        ("output_dir=${model.path", "output_dir"),
        ("data.train=???", "missing value"),
        ("steps=1,000", "steps"),
        ("steps={}", "steps"),
        ("reward_weights=[[1]]", "flat list"),
        (f"{OPTIONS}={{a:1", "Close its brackets"),
        ("algorithm=1", "Available options"),
        ("algorithm=", "Available options"),
    ],
)
def test_a_doubtful_override_is_refused(override, message):
    with pytest.raises(RolloutError, match=message):
        load_config("train", TrainConfig, [override])


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        (PROMPT, r'"Use \boxed{}"', r"Use \boxed{}"),
        (
            PROMPT,
            r'"\frac12 \text{m} \times \neq \right) \alpha"',
            r"\frac12 \text{m} \times \neq \right) \alpha",
        ),
        (PROMPT, r'"\\boxed{}\nthen\treturn \x08"', "\\boxed{}\nthen\treturn \b"),
        (PROMPT, r"90${}^\circ$ at ${seed}", r"90${}^\circ$ at 0"),
        (PROMPT, "|\n  \\boxed{}\n  ${}_2$", "\\boxed{}\n${}_2$"),
        ("scoring.format_pattern", r'"\bdone\b"', r"\bdone\b"),
        (STOP, r'["\nclass", "\r\n", "\ne)"]', ["\nclass", "\r\n", "\ne)"]),
        (STOP, r'"\n"', ["\n"]),
        (STOP, "[no, 1.10]", ["no", "1.10"]),
        ("data.answer_key", "no", "no"),
        ("output_dir", "12:30", "12:30"),
        ("output_dir", "010", "010"),
        ("seed", "010", 10),
        ("trainer.learning_rate", "1e-6", 1e-6),
        ("trainer.offload", "no\nlora:\n # rank: 8", False),
        (OPTIONS, "{enable_thinking: no, scale: 1e-6}", {"enable_thinking": False, "scale": 1e-6}),
    ],
)
def test_yaml_means_what_was_typed(from_yaml, key, typed, expected):
    section, _, name = key.rpartition(".")
    nested = f"{section}:\n {name}: {typed}" if section else f"{name}: {typed}"
    assert setting(from_yaml(nested), key) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_from_windows_with_dotted_keys(from_yaml, encoding):
    config = from_yaml(f'algorithm: ppo\r\nalgorithm.gamma: 0.9\r\n{PROMPT}: "\u00e9 \\boxed"\r\n', encoding)
    assert (config.algorithm.name, config.algorithm.gamma) == ("ppo", 0.9)
    assert config.data.system_prompt == "\u00e9 \\boxed"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (rf'{PROMPT}: "\sqrt{{2}}"', "(?s)line 1.*single quotes"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("trainer.offload: no\ntrainer: {offload: yes}", "trainer.offload twice"),
        ("data:\n  train: ???", "missing value"),
        (f"{STOP}:\n- Question:", "Quote an item"),
        ("seed: !!int x", "Cannot read the config file"),
        ("reward_options: &a {a: *a}", "contains itself"),
        (
            "reward_options:\n  a0: &a0 [x]\n"
            + "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(10)),
            "an alias contains itself, or the file stands for over 100,000 values",
        ),
        (f"{OPTIONS}: &loop {{a: *loop}}", "contains itself"),
        ("- seed", "must map keys"),
    ],
)
def test_doubtful_yaml_is_refused(from_yaml, text, message):
    with pytest.raises(RolloutError, match=message):
        from_yaml(text)


def test_likely_slips_are_pointed_out(from_yaml, caplog):
    from_yaml(f"{PROMPT}: Be brief  # a comment\n{STOP}: ['\\neq', \"\\n\"]")
    assert not caplog.text
    from_yaml(f"{PROMPT}: End with #### and the number\n{STOP}: ['\\n']\nwandb.project: \"\\beta\"")
    load_config("train", TrainConfig, [f"{OPTIONS}.enable_thinking=no", rf"{PROMPT}=Use \(x\)"])
    expected = [
        "starts a comment",
        "For a line break",
        "kept as typed",
        "write false",
        "keep its backslashes",
    ]
    for advice, message in zip(expected, caplog.messages, strict=True):
        assert advice in message


def test_every_config_file_counts_and_a_later_one_wins(tmp_path, capsys, from_yaml):
    (tmp_path / "a.yaml").write_text("steps: 7\nseed: 7\nalgorithm: ppo\nsampling: {n: 3}")
    (tmp_path / "b.yaml").write_text(
        'seed: 8\nsampling: {top_k: 5}\ndata: {system_prompt: "\\x08oxed \\u202e"}'
    )
    files = [f"--config={tmp_path / name}" for name in ("a.yaml", "b.yaml")]
    assert main(["train", *files, "sampling.top_k=6", "--show-config"]) == 0
    shown = capsys.readouterr().out
    assert r'"\x08oxed \u202e"' in shown
    config = from_yaml(shown)
    assert (config.steps, config.seed, config.sampling.n, config.sampling.top_k) == (7, 8, 3, 6)
    assert (config.algorithm.name, config.data.system_prompt) == ("ppo", "\boxed \u202e")


def test_any_text_in_a_shown_config_reads_back(from_yaml):
    pieces = [*"\\\\\n\t\r\b\a\x1b\x85\u00a0\u2028\u00e9\U0001f600 '\"#:${}n", "${", "${seed}", "oxed", "eq"]
    pieces += ["ext", "1e-6", "010", "no", "null", "~", "2024-01-02"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 5))) for _ in range(1500)]
    config = load_config("train", TrainConfig, [])
    config.data.chat_template_options = {"texts": texts}
    config.data.system_prompt, config.sampling.stop = "".join(texts[:100]), texts[:10]
    assert from_yaml(config_yaml(config)) == config


def test_a_shown_config_holds_neither_the_api_key_nor_a_stand_in(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ROLLOUT_API_KEY", "secret")
    assert main(["serve", "--show-config"]) == 0
    (tmp_path / "shown.yaml").write_text(shown := capsys.readouterr().out)
    assert "secret" not in shown
    assert load_config("serve", ServeConfig, [], tmp_path / "shown.yaml").api_key == "secret"
    monkeypatch.delenv("ROLLOUT_API_KEY")
    with pytest.raises(RolloutError, match="ROLLOUT_API_KEY"):
        load_config("serve", ServeConfig, [], tmp_path / "shown.yaml")
