"""Agents on OpenAI's and Anthropic's SDKs. A row's `case` names one, and `folder` takes their notes."""

import asyncio
import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import anthropic
import openai

client = openai.OpenAI(max_retries=0)  # made at import, before there is an episode
assert client.models.list().data
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def run(row, folder):
    return globals()[row["case"]](Path(folder))


def user(text):
    return {"role": "user", "content": text}


def ask(messages, client=client, **options):
    return client.chat.completions.create(model="gpt-4o", messages=messages, **options).choices[0].message


def goes_on(_):
    messages = [user("a")]
    for text in "bc":
        messages += [ask(messages, temperature=0, max_tokens=1, frequency_penalty=1), user(text)]
    ask(messages)
    return 0.5


def wants_json(_):
    text_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["a", "b"]}}}
    first = ask([user("a")], response_format=text_format)
    ask([user("a"), first, user("b")])
    return first.content.strip() in ('"a"', '"b"') or len(first.content) == 6


def streams(_):
    chunks = client.chat.completions.create(model="m", messages=[user("a")], stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    ask([user("a"), {"role": "assistant", "content": text}, user("b")])
    return 1


def rewrites(_):
    first = ask([user("a")])
    ask([user("a"), {"role": "assistant", "content": f"Said: {first.content}"}, user("b")])
    return 1


def branches(_):
    choices = client.chat.completions.create(model="m", messages=[user("a")], n=2).choices
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda text: ask([user("a"), choices[1].message, user(text)]), "bcc"))
    return 1


def uses_a_tool(_, keeps_reasoning=True):
    reply = ask([user("a")], tools=TOOLS).model_dump(
        exclude=set() if keeps_reasoning else {"reasoning_content"}
    )
    function = reply["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(json.loads(function["arguments"]), indent=4, sort_keys=True)
    messages = [
        user("a"),
        reply,
        {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "2"},
    ]
    messages += [ask(messages, tools=TOOLS), user("b")]
    ask(messages, tools=TOOLS)
    return 1


def drops_reasoning(folder):
    return uses_a_tool(folder, keeps_reasoning=False)


def stops(_):
    ask([user("a"), ask([user("a")], stop="STOP"), user("b")])
    return 1


def gives_up(_):
    with suppress(openai.APITimeoutError):
        ask([user("slow")], timeout=0.3)
    ask([user("a")])
    return 1


def waits(_):
    ask([user("slow")], timeout=2)
    return 1


def waits_for_a_stream(_):
    chunks = client.chat.completions.create(model="m", messages=[user("slow")], stream=True, timeout=2)
    return [chunk.choices[0].finish_reason for chunk in chunks][-1] == "length"


def waits_for_a_response(_):
    with client.responses.stream(model="m", input="slow", timeout=2) as stream:
        return [event.type for event in stream][-1] == "response.incomplete"


def waits_for_a_message(_):
    request = {"model": "m", "max_tokens": 1, "messages": [user("slow")], "timeout": 2}
    with anthropic.Anthropic(max_retries=0).messages.stream(**request) as stream:
        return stream.get_final_message().stop_reason == "max_tokens"


async def notes_its_environment(folder):
    key = os.environ["OPENAI_API_KEY"]
    started_with = await asyncio.to_thread(Path("/proc/self/environ").read_text)
    (folder / f"{key}.json").write_text(json.dumps({"started_with": started_with, **os.environ}))
    ask([user(key[-8:])])
    await ask_async(key[-8:])
    return 1


async def ask_async(text):
    async with openai.AsyncOpenAI() as own:
        await own.chat.completions.create(model="m", messages=[user(text)])


def raises(_):
    ask([user("a")])
    raise ValueError("no luck")


def crashes(_):
    ask([user("a")])
    os._exit(3)


def hangs(folder):
    leaves_a_program(folder, "hung")
    time.sleep(600)


def leaves_a_program(folder, name="left"):
    (folder / name).write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True, env={}).pid))
    ask([user("a")])
    return 1


def never_calls(_):
    return 1


def overruns(_):
    ask([user("a")])
    ask([user("a" * 2000)])


def loops(_):
    while True:
        ask([user("a")])


def returns_text(_):
    return ask([user("a")]).content
