"""Defines a support desk with tools.

The agent must ask for the order's number, look it up, and refund it only if it is recent enough.
The model reads the tools' docstrings as their descriptions.
"""

from collections.abc import Callable

from trimtab import Environment, EnvSettings, Observation, Step, Task, ToolCall

REFUND_DAYS = 30


class DeskSettings(EnvSettings):
    customer_model: str | None = None
    """The model at `endpoints.customer` that simulates the customer. Null uses fixed replies."""


class SupportDesk(Environment):
    Settings = DeskSettings
    settings: DeskSettings
    reward_names = ("resolved", "checked")
    split_by = "order"
    instructions = (
        f"You work at a support desk. An order can be refunded for {REFUND_DAYS} days. "
        "Ask for its number, look it up, then refund or decline."
    )

    def __init__(self, settings: DeskSettings) -> None:
        super().__init__(settings)
        self.deterministic = settings.customer_model is None

    def reset(self, task: Task, seed: int) -> Observation:
        self.case = task.data
        self.is_refundable = self.case["days_ago"] <= REFUND_DAYS
        self.knows_number = self.has_looked = False
        self.chat = [{"role": "assistant", "content": self.case["opening"]}]
        return Observation(self.case["opening"])

    def tools(self) -> list[Callable[..., object]]:
        return [self.look_up, self.settle]

    def look_up(self, order: str) -> dict[str, object]:
        """Finds an order.

        Args:
            order: Its number, such as A123.
        """
        if order != self.case["order"]:
            return {"error": "no such order"}
        self.has_looked = True
        return {"item": self.case["item"], "days_ago": self.case["days_ago"]}

    def settle(self, order: str, refund: bool) -> Step:
        """Refunds or declines, and closes the case."""
        is_right = order == self.case["order"] and refund == self.is_refundable
        rewards = {"resolved": float(is_right), "checked": float(self.has_looked)}
        return Step(Observation("Closed."), rewards, done=True, success=is_right)

    def step(self, action: str) -> Step:
        """Sends a reply that has no tool call to the customer."""
        self.chat.append({"role": "user", "content": action})
        answer = self._customer_answers(action)
        self.chat.append({"role": "assistant", "content": answer})
        self.knows_number |= self.case["order"] in answer
        return Step(Observation(answer))

    def _customer_answers(self, message: str) -> str:
        if self.settings.customer_model is None:
            is_asked = "number" in message.lower()
            return f"It is {self.case['order']}." if is_asked else "So will you refund it?"
        role = f"You want a refund. If asked, your order is {self.case['order']}. Be brief."
        opening = [{"role": "system", "content": role}, {"role": "user", "content": "Hello."}]
        return self.ask("customer", self.settings.customer_model, [*opening, *self.chat])

    def identify_state(self) -> object:
        """A simulated customer remembers the chat, and the fixed one does not."""
        return [self.knows_number, self.has_looked, self.settings.customer_model and self.chat]

    def expert_action(self) -> str | ToolCall:
        if not self.knows_number:
            return "Sorry about that. What is the order's number?"
        if not self.has_looked:
            return ToolCall("look_up", {"order": self.case["order"]})
        return ToolCall("settle", {"order": self.case["order"], "refund": self.is_refundable})
