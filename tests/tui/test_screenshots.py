"""Every view and dialog looks as it does in `screenshots/`, at both sizes."""

import pytest

from screenshots.take import FOLDER, SHOTS, SIZES, picture, staged

pytestmark = pytest.mark.slow

SETTLE_SECONDS = 15


@pytest.fixture
def still_demo():
    """Overrides the suite's fixture: with the clock frozen, the jobs that come and go can stay."""


@pytest.mark.parametrize("name", SHOTS)
async def test_the_screen_matches_its_stored_picture(name, tmp_path):
    async with staged(name) as user:
        for subfolder, size in SIZES.items():
            path = FOLDER / subfolder / f"{name}.svg"
            stored = path.read_text(encoding="utf-8") if path.exists() else ""
            await user.pilot.resize_terminal(*size)
            try:
                await user.until(lambda stored=stored: picture(user) == stored, SETTLE_SECONDS)
            except AssertionError:
                (actual := tmp_path / path.name).write_text(picture(user), encoding="utf-8")
                message = (
                    f"The screen differs from {path}. It is saved as {actual}. If the change is intended, "
                    f"run `make screenshots`, look at the new pictures and commit them.\n{user.text}"
                )
                raise pytest.fail.Exception(message, pytrace=False) from None


@pytest.mark.parametrize("subfolder", SIZES)
def test_no_stored_picture_is_left_uncompared(subfolder):
    assert {path.stem for path in (FOLDER / subfolder).glob("*.svg")} == set(SHOTS)
