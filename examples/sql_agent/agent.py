"""A LangGraph agent that answers questions about US geography with SQL, and repairs its errors."""

from database import SCHEMA, QueryError, query
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph

INSTRUCTIONS = f"Answer the question with one SQLite query on these tables.\n{SCHEMA}"
MAX_ATTEMPTS = 2

model = ChatOpenAI(model="gpt-4o-mini")


class State(MessagesState):
    rows: list[tuple]
    attempts: int


def write_query(state: State) -> dict:
    return {"messages": [model.invoke(state["messages"])], "attempts": state["attempts"] + 1}


def run_query(state: State) -> dict:
    try:
        rows, problem = query(state["messages"][-1].text), "No rows."
    except QueryError as error:
        rows, problem = [], f"Error: {error}"
    return {"rows": rows, "messages": [] if rows else [("user", problem)]}


def next_step(state: State) -> str:
    return END if state["rows"] or state["attempts"] == MAX_ATTEMPTS else "write_query"


builder = StateGraph(State).add_sequence([write_query, run_query])
builder.add_edge(START, "write_query").add_conditional_edges("run_query", next_step)
graph = builder.compile()


def run(task: dict) -> list[tuple]:
    """Returns the rows that answer the task's question."""
    messages = [("system", INSTRUCTIONS), ("user", task["question"])]
    return graph.invoke({"messages": messages, "attempts": 0})["rows"]


def check(task: dict, rows: list[tuple]) -> bool:
    """Says whether the rows are those of the task's reference query."""
    return set(rows) == set(query(task["sql"]))
