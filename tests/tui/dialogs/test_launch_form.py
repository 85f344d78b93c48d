import json
import re
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from textual.events import Paste

from gpufleet.errors import NoCapacity
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.fleet.store.entries import Launch
from gpufleet.providers.demo.provider import Cloud
from gpufleet.secret import MASK, Secret
from gpufleet.tasks.request import Overrides, build_request, parse_request
from gpufleet.tui.dialogs.launch import form as launch_form
from gpufleet.tui.dialogs.launch.draft import assess
from gpufleet.tui.dialogs.launch.fields import ENTRIES
from gpufleet.tui.dialogs.launch.form import LaunchForm
from gpufleet.tui.dialogs.launch.preview import PreviewDialog
from screenshots.take import staged
from tests.support.dashboard import dashboard
from tests.support.spending import configure

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@asynccontextmanager
async def form(size=(80, 24), ascii=False, **texts):
    async with dashboard(open_fleet(Options(demo=True)), size, ascii=ascii) as user:
        await user.press("n")
        await user.sees("best first")
        names = list(ENTRIES)
        for name in names[: max(map(names.index, texts), default=-1) + 1]:
            user.app.post_message(Paste(texts.get(name, "")))
            await user.press("tab")
        yield user


def launches(user):
    return user.app.fleet.store.journal.entries(Launch)


async def test_a_job_is_launched_tailed_and_torn_down_by_keys_alone():
    async with form() as user:
        assert "19 H100-SXM (5)" in user.text
        await user.press(*"hi", "tab", *"H100:2", "tab", *"echo ok", "enter")
        await user.sees("Launch hi?")
        assert "2x H100-SXM on prod" in user.text
        assert launches(user) == []
        await user.press("y")
        await user.sees("Launched hi")
        await user.press("4")
        await user.until(lambda: "hi" in user.selected.replace("▌", " ").split())
        await user.press("l")
        await user.sees("$ echo ok")
        await user.press("escape", "x")
        await user.sees("Tear down hi?")
        await user.press("y")
        await user.sees("hi is gone.")


async def test_places_are_ranked_with_reasons_and_the_chosen_one_is_confirmed_with_its_price():
    async with form(gpus="H100:8") as user:
        await user.sees("research, hpc, lab  no node has 8x H100")
        assert user.order_of("$16.80/h", "$27.20/h", "$22.80/h") == ["$22.80/h", "$27.20/h", "$16.80/h"]
        await user.press("down", "enter")
        await user.sees("on cirrus (us-east), $27.20/h, $652.80/day")
        await user.press("enter")
        await user.no_longer_sees("$652.80/day")
        assert launches(user) == []


async def test_no_mistake_closing_or_clearing_loses_what_was_typed():
    command = "train " + "x" * 900 + " [/end]"
    async with form(name="kept", command=command, lease="4") as user:
        await user.press("enter")
        await user.sees("First correct what is named below")
        assert "is not a duration" in user.text
        await user.press("escape", "n", "tab", "tab")
        await user.sees("kept")
        assert "[/end]" in user.text
        await user.press("ctrl+n")
        await user.no_longer_sees("kept")
        await user.press("ctrl+n")
        await user.sees("kept")


async def test_a_refused_launch_says_why_and_gives_the_form_back(monkeypatch):
    def sold_out(*arguments):
        raise NoCapacity("someone was quicker")

    monkeypatch.setattr(Cloud, "submit", sold_out)
    async with form(name="unlucky", gpus="A10") as user:
        await user.press("enter")
        await user.sees("Launch unlucky?")
        await user.press("y")
        await user.sees("unlucky was not launched")
        assert "quicker" in user.text
        await user.press("enter", "n")
        await user.sees("Name    unlucky")


async def test_a_launch_goes_on_when_its_dialog_is_hidden():
    async with form(name="boot", gpus="A10") as user:
        await user.press("enter")
        await user.sees("Launch boot?")
        await user.press("y")
        await user.until(lambda: launches(user))
        await user.press("escape")
        await user.until(lambda: launches(user)[0].handed_over)
        assert len(launches(user)) == 1


async def test_a_wait_for_room_can_be_hidden_found_again_and_cancelled():
    async with form(name="later", gpus="MI300X:8", max_price="30") as user:
        await user.press("tab", "tab", "space", "enter")
        await user.sees("Waits for room")
        await user.press("y")
        await user.sees("Waiting for room for later")
        await user.press("escape", "n", "ctrl+t")
        await user.sees("Waiting for room for later")
        await user.press("escape", "escape")
        await user.sees("The launch of later is under way")
        await user.press("ctrl+t")
        await user.sees("Waiting for room for later")
        await user.press("c")
        await user.sees("was cancelled")
        await user.no_longer_sees("is under way")
        assert launches(user) == []


async def test_the_preview_masks_secrets_and_a_saved_form_is_a_task_file(monkeypatch):
    monkeypatch.setenv("FORM_TOKEN", "form-secret-123")
    Path("mine.yaml").write_text("precious")
    async with form(
        name="mine", gpus="L40S:2", command="a && b", env="A='x y'", secrets="FORM_TOKEN"
    ) as user:
        await user.press("ctrl+p")
        await user.sees(f"FORM_TOKEN: '{MASK}'")
        for answer in ("enter", "y"):
            assert Path("mine.yaml").read_text() == "precious"
            if answer == "enter":
                await user.press("escape")
            await user.press("ctrl+s")
            await user.sees("Name the file")
            await user.press("enter")
            await user.sees("Replace mine.yaml?")
            await user.press(answer)
        await user.sees("Saved the task")
    (task,) = build_request(Path("mine.yaml"), Overrides()).tasks
    assert (task.gpu_model, task.gpus, task.run, task.env) == ("L40S", 2, "a && b", {"A": "x y"})
    assert "form-secret-123" not in Path("mine.yaml").read_text()


async def test_a_task_file_is_opened_overridden_uploaded_and_offered_again():
    Path("train.yaml").write_text("resources: {accelerators: 'L40S:1'}\nworkdir: .\nrun: python train.py\n")
    async with form(name="typed") as user:
        await user.press("ctrl+o")
        await user.sees("train.yaml")
        await user.press("z", "enter")
        await user.sees("task file")
        await user.press("backspace", "enter")
        await user.sees("python train.py")
        await user.press("right", "2", "enter")
        await user.sees("Launch train2?")
        await user.press("y")
        await user.sees("Launched train2: 1x L40S on prod")
        await user.press("n", "ctrl+o")
        await user.sees("1x L40S on prod,")
        await user.press("enter")
        await user.sees("Launch from train2")


async def saved(user):
    await user.press("ctrl+s")
    await user.sees("Name the file")
    await user.press(*"out", "enter")
    await user.until(Path("out").exists)
    return build_request(Path("out"), Overrides()).tasks[0]


async def open_task(user, text):
    Path("task.yaml").write_text(text)
    Path("config.yaml").write_text("providers: {}")
    await user.press("ctrl+o")
    await user.sees("task.yaml")
    assert "config.yaml" not in user.text
    await user.press("enter")
    await user.sees("Launch from task.yaml")
    await user.sees("A=1")


async def test_the_size_the_idle_limit_and_spot_reach_the_task():
    async with form(cpus="12", memory="96GB", idle="45m", max_price="") as user:
        await user.press("space")
        task = await saved(user)
        assert (task.cpus, task.memory_gib, task.idle_seconds, task.spot) == (12, 96, 2700, True)


async def test_what_a_task_file_sets_is_shown_and_its_spot_can_be_switched_off():
    async with form() as user:
        await open_task(user, "envs: {A: 1}\nresources: {cpus: 12+, memory: 4x, use_spot: true}\nrun: train")
        await user.sees("[x] rent a spot machine")
        assert re.search(r"CPUs +12 +Memory +48GB", user.text)
        await user.click("rent a spot machine")
        await user.sees("[ ] rent a spot machine")
        task = await saved(user)
        assert (task.cpus, task.memory_gib, task.spot) == (12, 48, False)


async def test_the_form_opens_on_the_spot_or_on_demand_offer_that_was_picked(vast, home):
    configure(home, vast)
    async with dashboard(open_fleet(Options())) as user:
        fleet = user.app.fleet
        await user.until(lambda: fleet.snapshot().offers)
        for tier in ("spot", "on-demand"):  # The second starts from the draft that the first left.
            offer = next(it for it in fleet.snapshot().offers if (it.tier, it.gpus) == (tier, 8))
            await user.app.push_screen(LaunchForm(fleet, print, offer))
            await user.sees("best first")
            await user.press("enter")
            await user.sees(f"${offer.price_per_hour:.2f}/h, $")
            assert ("It is a spot machine" in user.text) == (tier == "spot")
            await user.press("escape", "escape")


async def test_an_edited_script_keeps_its_lines():
    script = "# train it\ntrain \\\n\t--epochs "
    async with form() as user:
        await open_task(user, f"envs: {{A: 1}}\nrun: {json.dumps(script + '3')}")
        await user.press("tab", "tab", "right", "backspace", "5")
        await user.sees("--epochs 5")
        assert (
            len(
                {y for y, line in enumerate(user.lines) if re.search("# train it|train .  |--epochs 5", line)}
            )
            == 3
        )
        assert (await saved(user)).run == script + "5"


async def test_inherited_text_with_a_secret_in_it_is_not_opened_for_editing():
    async with form() as user:
        await open_task(user, "envs: {A: 1}\nsecrets: {T: hf_AbC123xyz}\nrun: login hf_AbC123xyz")
        await user.press("tab", "tab", "right")
        await user.sees("edit it in its file")
        await user.press("left", "backspace")
        assert "hf_AbC" not in user.text


async def test_pasted_lines_stay_lines_in_a_script_alone(monkeypatch):
    monkeypatch.setenv("ONE", "1")
    monkeypatch.setenv("TWO", "2")
    async with form(name="one\r\n", command="# note\r\n\x1b[2Jtrain\r\n", secrets="ONE\nTWO") as user:
        task = await saved(user)
        assert (task.name, task.run, set(task.secrets)) == ("one", "# note\ntrain", {"ONE", "TWO"})


async def test_a_pasted_line_with_an_invisible_character_keeps_its_indentation_and_its_text():
    script = f"if true; then\n    echo 👩\u200d💻 a\u00a0b {Secret('key-5a4b3c2d1e').reveal()}\nfi"
    async with form(command=script) as user:
        assert user.app.screen.query_one("#command").text == script
        assert "5a4b3c2d1e" not in user.text
        await user.press("ctrl+p")
        await user.sees("│        echo 👩\u200d💻 a\u00a0b ****")


@pytest.mark.parametrize(
    ("keys", "kept"),
    [(["right", "ctrl+w"], {"A": "1"}), ([*"C=3"], {"A": "1", "B": "2", "C": "3"})],
    ids=["deleted from the inherited list", "added to it"],
)
async def test_inherited_variables_are_edited_or_added_to(keys, kept):
    async with form() as user:
        await open_task(user, "envs: {A: 1, B: 2}\nrun: train")
        await user.press(*["tab"] * list(ENTRIES).index("env"), *keys)
        assert (await saved(user)).env == kept


async def test_a_waiting_job_opens_the_form_on_its_way_out():
    async with dashboard(open_fleet(Options(demo=True))) as user:
        fleet = user.app.fleet
        await user.until(lambda: {"cirrus"} <= {offer.provider for offer in fleet.snapshot().offers})
        snapshot = fleet.snapshot()
        way_out = next(it for it in snapshot.offers if it.price_per_hour == 27.2)
        await user.app.push_screen(LaunchForm(fleet, print, way_out, snapshot.find("prod/job/sft-70b")))
        await user.press("enter")
        await user.sees("Launch sft-70b-2?")
        assert "8x H100-SXM on cirrus" in user.text


async def test_launching_like_ones_own_job_repeats_its_whole_task():
    async with form(name="mine", gpus="H100:2", command="echo again", env="A=1") as user:
        await user.press("enter")
        await user.sees("Launch mine?")
        await user.press("y")
        await user.sees("Launched mine")
        await user.press("4")
        await user.until(lambda: " mine " in user.selected.replace("▌", " "))
        user.app.fleet.store.journal.amend(Launch, launches(user)[0].id, state="ended")
        await user.press("N")
        await user.sees("echo again")
        await user.press("enter")
        await user.sees("Launch mine-2?")
        await user.press("y")
        await user.sees("Launched mine-2")
        (task,) = parse_request(launches(user)[-1].task_file, Overrides()).tasks
        assert (task.gpus, task.run, task.env) == (2, "echo again", {"A": "1"})


async def test_launching_like_someone_elses_job_says_that_its_command_is_not_known():
    async with dashboard(open_fleet(Options(demo=True)), view="jobs") as user:
        await user.press("N")
        await user.sees("type its command")
        await user.press("tab", "tab", "x")
        await user.no_longer_sees("type its command")


async def test_clicks_fill_in_the_form_but_never_confirm_it():
    async with form(size=(100, 24), gpus="H100:8") as user:
        await user.sees("$27.20/h")
        await user.click("when the job succeeds")
        await user.click("$27.20/h")
        await user.sees("[x] when the job succeeds")
        await user.press("escape", "n")
        await user.sees("› cirrus")
        await user.click("enter launch")
        await user.sees("on cirrus (us-east), $27.20/h")
        await user.click("y launch")
        await user.click("enter or esc")
        await user.no_longer_sees("Launch task?")
        assert launches(user) == []


@pytest.mark.parametrize("size", [(80, 22), (80, 20), (60, 15), (40, 10)])
async def test_a_short_form_keeps_the_places_the_keys_and_the_field_in_use(size):
    async with form(gpus="H100:8") as user:
        await user.pilot.resize_terminal(*size)
        entries = list(ENTRIES.values())
        for entry in (*entries[2:], *entries[:2]):
            await user.sees(f"▌{entry.label}")
            await user.sees("$22.80/h")
            assert all(text in user.text for text in ("$22.80/h", "enter launch", "esc close"))
            await user.press("tab")


@pytest.mark.parametrize("size", [(80, 24), (40, 12), (10, 4)])
async def test_the_form_is_pure_ascii_on_request_and_survives_any_size(size):
    async with form(ascii=True, command="語") as user:
        await user.pilot.resize_terminal(*size)
        for key in ("down", "shift+tab", *["ctrl+j"] * 5, "ctrl+p"):
            await user.press(key)
            assert user.text.isascii()
        await user.until(lambda: isinstance(user.app.screen, PreviewDialog))
        assert user.text.isascii()


@pytest.mark.parametrize(
    ("keys", "command"),
    [
        (["ctrl+j", *"three"], "one two\nthree"),
        (["ctrl+left", *"and "], "one and two"),
        (["ctrl+shift+left", "2"], "one 2"),
        (["ctrl+j", "b", "up", "home", "shift+end", "a"], "a\nb"),
        (["shift+home", "ctrl+c", "end", "ctrl+v"], "one twoone two"),
        (["ctrl+w", "ctrl+underscore"], "one two"),
    ],
    ids=["a new line", "word movement", "selection", "arrows within the script", "copy and paste", "undo"],
)
async def test_the_command_is_edited_as_in_any_editor(keys, command):
    async with form() as user:
        user.type_ahead("tab", "tab", *"one two", *keys)
        assert (await saved(user)).run == command


async def test_keys_typed_in_one_burst_reach_the_right_fields_in_order():
    async with dashboard(open_fleet(Options(demo=True))) as user:
        user.type_ahead(*"nqx", "backspace", *"uick", "tab", *"L40S", "tab", *"x q", "home", "e", "enter")
        await user.sees("Launch quick?")
        await user.press("escape")
        task = await saved(user)
        assert (task.name, task.gpu_model, task.run) == ("quick", "L40S", "ex q")


async def test_text_typed_just_before_escape_is_kept():
    async with form() as user:
        user.type_ahead(*"hasty", "escape", "n")
        await user.press("2")
        await user.sees("hasty2")


@pytest.mark.parametrize("field", ["command", "env"])
async def test_a_secret_typed_into_a_field_is_masked_and_markup_is_not_read(field):
    secret = Secret("hf_Typed987xyz").reveal()
    async with form(size=(100, 24), **{field: f"A={secret} B=[/b]"}) as user:
        await user.sees(f"A={'*' * len(secret)} B=[/b]")


async def test_inherited_text_is_shown_without_markup_or_escape_codes():
    async with form() as user:
        await open_task(user, 'envs: {A: 1}\nrun: "ls [/data] \\e[2J"')
        for key in ("tab", "tab", "right"):
            await user.press(key)
            await user.sees("ls [/data] ?[2J")


async def test_no_plugin_code_runs_on_the_screens_thread(monkeypatch):
    threads, plan = set(), Cloud.plan

    def recording(*arguments):
        threads.add(threading.current_thread())
        return plan(*arguments)

    monkeypatch.setattr(Cloud, "plan", recording)
    async with form(gpus="A10") as user:
        for key, shown in (("ctrl+p", "What would be sent"), ("enter", "Launch task?")):
            await user.press(key)
            await user.sees(shown)
            await user.press("escape")
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("tabs", [0, 2], ids=["a field", "the editor"])
async def test_an_idle_form_writes_nothing(monkeypatch, tabs):
    rankings = []
    monkeypatch.setattr(launch_form, "RANK_AGAIN_SECONDS", 0.3)
    monkeypatch.setattr(launch_form, "assess", lambda *given: rankings.append(1) or assess(*given))
    async with staged("overview") as user:  # Its clock stands still.
        await user.press("n", *["tab"] * tabs, "x")
        await user.sees("best first")
        rankings.clear()
        await user.until(lambda: len(rankings) > 5)
        rankings.clear()
        updates = []
        user.app._display = lambda screen, update: update and updates.append(update)
        await user.until(lambda: len(rankings) > 5)  # longer than a cursor's blink
        assert updates == []


async def test_without_colour_the_cursor_the_selection_and_the_place_still_show(monkeypatch):
    def reversed_text():
        return [it.text for strip in user.strips for it in strip if it.style.reverse]

    monkeypatch.setenv("NO_COLOR", "1")
    async with form() as user:
        for word in ("word", "A10", "script"):
            await user.press(*word, "left")
            await user.until(lambda word=word: word[-1] in reversed_text())
            await user.press("shift+home")
            await user.until(lambda word=word: word[:-1] in "".join(reversed_text()))
            await user.press("tab")
        await user.until(lambda: "1x A10" in "".join(reversed_text()))
        colours = (
            it for strip in user.strips for _, style, _ in strip for it in (style.color, style.bgcolor)
        )
        assert all(colour is None or colour.is_default for colour in colours)
