"""What the training records show, at no cost. They are too noisy to convict: validation does."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

Records = Sequence[Mapping[str, Any]]

_RECENT = 5
_KL_JUMP = 4
_LARGE_KL = 0.05
_FORMAT_DIP = 0.1
_BROKEN_ITERATIONS = 3


def looks_wrong(records: Records) -> bool:
    """Whether the last iteration is reason to validate before it is due."""
    *earlier, now = records[-_RECENT - 1 :]
    if now.get("skipped_steps") or now["diverged_share"]:
        return True
    usual_kl = median([abs(each.get("kl_old", 0.0)) for each in earlier] or [0.0])
    if abs(now.get("kl_old", 0.0)) > max(_LARGE_KL, _KL_JUMP * usual_kl):
        return True
    if not earlier:
        return False
    success, valid = (fmean(each[name] for each in earlier) for name in ("success", "valid_format"))
    # Episodes of a group share their luck, so groups are what counts.
    noise = math.sqrt(success * (1 - success) / now["groups_sampled"])
    dip = success - now["success"]
    return bool(dip > max(2 * noise, 0.05) or valid - now["valid_format"] > _FORMAT_DIP)


def cannot_step(records: Records) -> bool:
    """Whether no step has had a finite gradient for some time, so that waiting will not help."""
    last = records[-_BROKEN_ITERATIONS:]
    broken = [each for each in last if each.get("skipped_steps") and not each["optimizer_steps"]]
    return len(broken) == _BROKEN_ITERATIONS


def lost_entropy(records: Records) -> float | None:
    """Half the first entropy, if the last is below that."""
    entropies = [each["entropy"] for each in records if "entropy" in each]
    return entropies[0] / 2 if entropies and entropies[-1] < entropies[0] / 2 else None


def symptoms(records: Records) -> list[str]:
    """In words, what went wrong between the first record and the last."""
    first, last = records[0], records[-1]
    found = []
    if skipped := sum(each.get("skipped_steps", 0) for each in records):
        found.append(f"{skipped} steps had a gradient that was not finite")
    if last["diverged_share"]:
        found.append("the logits ceased to be finite")
    if (moved := max(abs(each.get("kl_old", 0.0)) for each in records)) > _LARGE_KL:
        found.append(f"updates left the policy that collected their data (KL {moved:.2g})")
    if first["valid_format"] - last["valid_format"] > _FORMAT_DIP:
        before, after = first["valid_format"], last["valid_format"]
        found.append(f"valid replies fell from {before:.0%} to {after:.0%}")
    if lost_entropy(records):
        found.append("the entropy fell by more than half")
    if last["flat_share"] - first["flat_share"] > 0.3:
        found.append(f"{last['flat_share']:.0%} of the groups had become flat")
    return found
