"""An agent with two calls: it drafts an answer, and then checks the draft in a new conversation.

Usage: rollout train episodes.agent=examples/agent.py:solve
"""

import re
from typing import Any

from openai import OpenAI

client = OpenAI()  # it reads OPENAI_BASE_URL and OPENAI_API_KEY


def ask(question: str) -> str:
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content


def solve(row: dict[str, Any]) -> float:
    draft = ask(row["prompt"])
    answer = ask(f"Your notes say: {draft}\n\n{row['prompt']}")
    return float(re.findall(r"\d+", answer)[-1:] == [row["answer_text"]])
