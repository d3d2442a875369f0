"""The command that draws the README's picture."""

import runpy
from xml.etree import ElementTree

import pytest


@pytest.mark.outside
def test_the_picture_has_a_line_for_each_pass(capsys):
    names = runpy.run_module("diffusion_lfm.tools.benchmarks.picture", run_name="__main__")
    title, *passes = ElementTree.fromstring(capsys.readouterr().out).findall("{*}text")
    assert names["PROMPT"] in title.text and len(passes) == names["PASSES"]
    assert all(line[0].text for line in passes)  # each settled a token
