"""Writes the README's recording, docs/demo.svg: the demo, driven by keys, as an SVG that plays by itself."""

import asyncio
import re
from itertools import accumulate

from screenshots.take import FOLDER, follow, staged, still_picture

SIZE = (120, 32)
PATH = FOLDER.parent / "docs/demo.svg"
# Steps as in `take.SHOTS`, and for how many seconds their result is shown.
SCENES = (
    ("1", 4),
    ("2|?h100-01", 2),
    ("4|?pretrain-34b", 2),
    ("'/pretrain-34b'|enter|d|?30m ago", 2.5),
    ("l|r|r|r|?retransmitting", 2.5),
    ("escape|?30m ago|escape|escape|6|?scratch-7", 3),
    ("x|?Tear down scratch-7?", 3),
    ("escape|?PROBLEM|n|?best first|'lora-70b'|tab|'H100:8'|tab|'torchrun train.py'|?queues", 3),
    ("enter|?Launch lora-70b?", 3),
)


def as_animation(frames: list[str], seconds: list[float]) -> str:
    """A viewer that plays nothing shows the first frame."""
    total, starts = sum(seconds), [0, *accumulate(seconds)]
    opening = re.match(r"<svg[^>]*>", frames[0])
    assert opening
    rules, groups = [], []
    for number, frame in enumerate(frames):
        begin, end = (f"{100 * moment / total:.1f}%" for moment in starts[number : number + 2])
        steps = f"0%{{visibility:hidden}}{begin}{{visibility:visible}}{end},100%{{visibility:hidden}}"
        rules.append(
            f"@keyframes f{number}{{{steps}}}#f{number}{{animation:f{number} {total}s step-end infinite}}"
        )
        body = frame.removeprefix(opening[0]).removesuffix("</svg>\n")
        groups.append(f'<g id="f{number}" visibility="{"hidden" if number else "visible"}">{body}</g>')
    return "\n".join([opening[0], f"<style>{''.join(rules)}</style>", *groups, "</svg>\n"])


async def record() -> str:
    frames = []
    async with staged("overview") as user:
        await user.pilot.resize_terminal(*SIZE)
        for steps, _ in SCENES:
            await follow(user, steps)
            frames.append(await still_picture(user))
    return as_animation(frames, [seconds for _, seconds in SCENES])


if __name__ == "__main__":
    PATH.write_text(asyncio.run(record()), encoding="utf-8")
