from gpufleet.sdk import login_name
from tests.support.dashboard import Scripted, dashboard, fleet_of
from tests.support.rows import job


async def test_the_dashboard_rings_when_one_of_the_users_own_jobs_ends(folders, monkeypatch):
    def jobs(**ended):
        return [job("mine", owner=login_name(), **ended), job("theirs", owner="ana", **ended), old]

    old = job("old", owner=login_name(), status="failed")
    provider, bells = Scripted(jobs=jobs()), []
    async with dashboard(fleet_of(provider, folders), view="jobs") as user:
        monkeypatch.setattr(user.app, "bell", lambda: bells.append(1))
        await user.sees("theirs")
        provider.jobs = jobs(status="failed", exit_code=3)
        await user.sees("mine failed: exit code 3")
        assert (len(bells), "theirs failed" in user.text, "old failed" in user.text) == (1, False, False)


async def test_a_notice_covers_neither_the_selected_row_nor_the_keys(folders):
    provider = Scripted(jobs=[job(f"job-{number}") for number in range(40)])
    async with dashboard(fleet_of(provider, folders), size=(80, 24), view="jobs") as user:
        await user.press("G")
        whole_row = user.selected.split()
        user.app.notify("job-39 " + "has much to say " * 8, timeout=600)
        await user.until(lambda: "much to say" in user.text and user.selected.split() == whole_row)
        assert ("job-39" in whole_row[0], "q quit" in user.text, "40/40" in user.text) == (True, True, True)
        await user.press("escape")
        await user.until(lambda: "q quit" in user.lines[-1])
