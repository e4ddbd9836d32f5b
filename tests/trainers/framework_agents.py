"""Agents as their frameworks' own guides write them. A row's `framework` names one."""

import agents
import anthropic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def add(a: int) -> int:
    """Adds one."""
    return a + 1


solver = agents.Agent(name="b", instructions="S", tools=[agents.function_tool(add)])
triage = agents.Agent(name="a", instructions="S", handoffs=[solver])


async def openai_agents():
    return (await agents.Runner.run(triage, "Q")).final_output


async def openai_agents_streamed():
    result = agents.Runner.run_streamed(triage, "Q")
    async for _ in result.stream_events():
        pass
    return result.final_output


claude = anthropic.Anthropic()
ADD = {"name": "add", "input_schema": {"type": "object", "properties": {"a": {"type": "integer"}}}}


async def anthropic_sdk():
    messages = [{"role": "user", "content": "Q"}]
    request = {"model": "claude-sonnet-4-5", "max_tokens": 4096, "system": "S", "tools": [ADD]}
    reply = claude.messages.create(messages=messages, **request)
    while reply.stop_reason == "tool_use":
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": str(add(**block.input))}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        with claude.messages.stream(messages=messages, **request) as stream:
            reply = stream.get_final_message()
    return reply.content[0].text


model = ChatOpenAI(model="gpt-4o", temperature=0).bind_tools([tool(add)])
builder = StateGraph(MessagesState)
builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
builder.add_node("tools", ToolNode([tool(add)]))
builder.add_edge(START, "model")
builder.add_conditional_edges("model", tools_condition)
builder.add_edge("tools", "model")
graph = builder.compile()


async def langgraph():
    return graph.invoke({"messages": [("system", "S"), ("user", "Q")]})["messages"][-1].content


async def run(row):
    return await globals()[row["framework"]]() == "1"
