"""Follows the tutorial in a real shell, and compares all that is printed with what it shows."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.examples import PROJECT, examples_in

ID, HOME = "[0-9a-f]{24}", "/home/you/tour"
#: The shell's notice of the kill, and the warning that the tutorial mentions.
NOISE = re.compile(r".*\bKilled\b|warning: .*\bcopy\b")


class Reader:
    def __init__(self, shell, folder):
        self.shell, self.folder = shell, folder
        #: What stands for each id and path of the page in this run.
        self.real = {HOME: str(folder.resolve())}

    def follow(self, example):
        if example.title:
            (self.folder / example.title).write_text(example.code)
            return
        steps = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", example.code)
        assert "".join(f"$ {command}\n{shown}" for command, shown in steps) == example.code
        for command, shown in steps:
            printed = self.type(self.translate(command), at_least=shown.count("\n"))
            for ours, theirs in zip(re.findall(ID, shown), re.findall(ID, printed), strict=False):
                self.real.setdefault(ours, theirs)
            assert printed == self.translate(shown), command

    def translate(self, text):
        return re.sub(f"{ID}|{HOME}", lambda found: self.real.get(found[0], found[0]), text)

    def type(self, command, at_least=0):
        """A background job prints after the prompt is back."""
        print(f"{command}\necho PROMPT", file=self.shell.stdin, flush=True)
        lines, is_back = [], False
        while not is_back or (command.endswith("&") and len(lines) < at_least):
            line = self.shell.stdout.readline()
            assert line, lines
            if line == "PROMPT\n":
                is_back = True
            elif not NOISE.match(line):
                lines.append(line)
        return "".join(lines)


@pytest.fixture
def reader(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen("bash", cwd=tmp_path, text=True, process_group=0, **pipes) as shell:
        try:
            yield Reader(shell, tmp_path)
        finally:
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.slow
def test_the_tutorial(reader, examples):
    reader.type(f"PATH='{os.path.dirname(sys.executable)}':$PATH")
    for example in examples:
        reader.follow(example)
    assert (reader.folder / "bank/alice").read_text() == "45\n"


@pytest.mark.campaign
def test_the_tutorial_from_a_fresh_install(reader, examples):
    [install] = examples
    reader.type(install.code.replace("/path/to/saga-overlay", f"'{PROJECT}'"))
    assert reader.type("command -v saga-overlay").startswith(str(reader.folder.resolve()))
    for example in examples_in(install.page):
        if example != install:
            reader.follow(example)
    assert (reader.folder / "bank/alice").read_text() == "45\n"
