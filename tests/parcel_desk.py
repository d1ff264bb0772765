"""A small agent with tools, in which faults can be planted. Workers load it by its path."""

from itertools import count

from trimtab import Environment, EnvSettings, Observation, Step, Task, ToolCall

QUESTIONS = {"track": "Where is my parcel", "hours": "When do you open", "rules": "Explain returns"}
ANSWERS = {
    "track": "It comes today",
    "hours": "At nine",
    "rules": "Pack the item, print the label, stick it on the box and bring it to any shop",
}
TYPES = ("home", "business", "locker", "abroad")


class ParcelSettings(EnvSettings):
    has_faults: bool = False


class ParcelDesk(Environment):
    Settings = ParcelSettings
    instructions = " ".join(["Help the customer.", *QUESTIONS.values(), *ANSWERS.values()])

    def tasks(self):
        for number in count():
            yield Task.of(number=number, need=list(QUESTIONS)[number % 3], type=TYPES[number % 4])

    def reset(self, task, seed):
        self.task, self.has_tracked = task.data, False
        return Observation(f"Ticket {self.task['number']}: {QUESTIONS[self.task['need']]}")

    def tools(self):
        return [self.track]

    def track(self) -> str:
        """Finds the parcel."""
        if self.settings.has_faults:
            return "Error: the carrier's API answered 503"
        self.has_tracked = True
        return "In the van"

    def step(self, action):
        need = self.task["need"]
        is_right = action == ANSWERS[need] and (self.has_tracked or need != "track")
        # A grader that refuses every answer to one type of task.
        is_right &= not (self.settings.has_faults and self.task["type"] == "abroad")
        return Step(Observation("Bye"), float(is_right), done=True, success=is_right)

    def expert_action(self):
        need = self.task["need"]
        return ToolCall("track") if need == "track" and not self.has_tracked else ANSWERS[need]
