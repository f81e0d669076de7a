"""The timetable for teachers agrees with the minutes that each chapter gives for its core."""

import re

import plain

TEACHERS = (plain.ROOT / "book/teachers.md").read_text(encoding="utf-8")
WEEKS = [
    (int(total), {name: int(minutes) for name, minutes in re.findall(r"`(\S+)` \((\d+)\)", pages)})
    for total, pages in re.findall(r"(?s)\*\*At home, (\d+) minutes:(.*?)\n- ", TEACHERS)
]


def core_minutes(source):
    core = re.search(r"(?s)\*\*Core:\*\*.*?(\d+)\s+minutes", source.read_text(encoding="utf-8"))
    return core and int(core[1])


def test_every_chapter_is_set_once_for_the_minutes_of_its_core():
    cores = {source.stem: core_minutes(source) for source in plain.chapters()}
    del cores["interview-questions"]  # it is used in class
    assert sorted(item for _, week in WEEKS for item in week.items()) == sorted(cores.items())


def test_each_week_adds_up_to_the_hours_that_are_promised():
    least, most = map(int, re.search(r"between (\d+) and (\d+) hours", TEACHERS).groups())
    totals = [sum(week.values()) for _, week in WEEKS]
    assert totals == [total for total, _ in WEEKS]
    assert least <= min(totals) / 60 and max(totals) / 60 <= most
