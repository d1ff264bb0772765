"""One task, solved with each real client: look up a word's code with a tool, and say it.

Every client is made at import, as in people's agents. The task's `client` field chooses one.
"""

import json

import anthropic
import openai
import pydantic_ai
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import agents

SYSTEM = "Find the code."
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
FUNCTION = {"name": "lookup", "description": "Finds a code.", "parameters": SCHEMA}


def lookup(word: str) -> str:
    """Finds a code."""
    if word == "broken":
        raise ConnectionError("the code book is down")
    return f"code of {word}"


OPENAI, ANTHROPIC = openai.OpenAI(), anthropic.Anthropic()
CHAT = ChatOpenAI(model="gpt-5").bind_tools([tool(lookup)])
GRAPH = (
    StateGraph(MessagesState)
    .add_node("model", lambda state: {"messages": CHAT.invoke(state["messages"])})
    .add_node("tools", ToolNode([tool(lookup)]))
    .add_edge(START, "model")
    .add_conditional_edges("model", tools_condition)
    .add_edge("tools", "model")
    .compile()
)
SDK_AGENT = agents.Agent("coder", instructions=SYSTEM, tools=[agents.function_tool(lookup)])
PYDANTIC_AGENT = pydantic_ai.Agent("openai:gpt-5", instructions=SYSTEM, tools=[lookup])


async def openai_chat(question, stream):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    tools = [{"type": "function", "function": FUNCTION}]
    while True:
        asked = {"model": "gpt-5", "messages": messages, "tools": tools}
        if stream:
            with OPENAI.chat.completions.stream(**asked) as events:
                reply = events.until_done().current_completion_snapshot.choices[0].message
        else:
            reply = OPENAI.chat.completions.create(**asked).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            result = lookup(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def openai_responses(question, stream):
    asked = {"model": "gpt-5", "instructions": SYSTEM, "input": question}
    asked["tools"] = [{"type": "function", **FUNCTION}]
    while True:
        if stream:
            with OPENAI.responses.stream(**asked) as events:
                response = events.get_final_response()
        else:
            response = OPENAI.responses.create(**asked)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        asked["previous_response_id"] = response.id
        asked["input"] = [
            {
                "type": "function_call_output",
                "call_id": call.call_id,
                "output": lookup(**json.loads(call.arguments)),
            }
            for call in calls
        ]


async def anthropic_messages(question, stream):
    messages = [{"role": "user", "content": question}]
    tools = [{"name": "lookup", "description": "Finds a code.", "input_schema": SCHEMA}]
    while True:
        asked = {"model": "claude", "max_tokens": 99, "system": SYSTEM, "tools": tools}
        if stream:
            with ANTHROPIC.messages.stream(messages=messages, **asked) as events:
                reply = events.get_final_message()
        else:
            reply = ANTHROPIC.messages.create(messages=messages, **asked)
        if reply.stop_reason != "tool_use":
            return reply.content[-1].text
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": lookup(**block.input)}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": results})


async def langgraph(question, stream):
    given = {"messages": [("system", SYSTEM), ("user", question)]}
    modes = ["values", "messages"] if stream else ["values"]
    events = [each async for each in GRAPH.astream(given, stream_mode=modes)]
    return events[-1][1]["messages"][-1].text


async def openai_agents(question, stream):
    if not stream:
        return (await agents.Runner.run(SDK_AGENT, question)).final_output
    result = agents.Runner.run_streamed(SDK_AGENT, question)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_agent(question, stream):
    async def read(_, events):
        async for _ in events:
            pass

    handler = read if stream else None
    return (await PYDANTIC_AGENT.run(question, event_stream_handler=handler)).output


async def run(task):
    return await globals()[task["client"]](task["question"], task["stream"])


def check(task, result):
    return result == "yes"
