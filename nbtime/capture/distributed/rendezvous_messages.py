"""What the messages of a meeting come to."""

from nbtime.capture.distributed import failures
from nbtime.capture.distributed.failures import FailureScope, RankFailure
from nbtime.capture.distributed.rendezvous import Message


def merge(messages: list[Message]) -> Message:
    numbers: dict[str, float] = {}
    places: dict[str, dict[str, int]] = {}
    for message in sorted(messages, key=lambda message: message["rank"]):
        for name, number in message["numbers"].items():
            numbers[name] = max(numbers.get(name, number), number)
        for aspect, place in message["place"].items():
            places.setdefault(aspect, {}).setdefault(place, message["rank"])
    found = [message["failure"] for message in messages if message["failure"]]
    return {
        "numbers": numbers,
        "places": {aspect: list(seen.items())[:2] for aspect, seen in places.items()},
        "failure": max(found, key=failures.gravity, default=None),
        "untold": max(message["untold"] for message in messages),
        "grows": any(message["grows"] for message in messages),
    }


def out_of_step(outcome: Message) -> RankFailure | None:
    for seen in outcome["places"].values():
        if len(seen) > 1:
            (first, one), (second, other) = seen
            why = "All must make the same call."
            if untold := outcome["untold"]:
                why = f"{untold} · It knew of no other rank yet: name them with group=."
            text = (
                f"The ranks are out of step: rank {one} has {first}, rank {other} {second}. {why}"
            )
            return failures.new(FailureScope.REFUSAL, text)
    return None
