import json
import subprocess

import pytest

from tests.end_to_end.servers import COMMAND, wait_until
from tests.service.test_cli import run


def line(number, **body):
    body = {"prompt": [3 + number % 290, 7], "max_tokens": 20, "seed": number, "return_token_ids": True} | body
    return json.dumps({"custom_id": f"n{number}", "method": "POST", "url": "/v1/completions", "body": body})


def answers(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def tokens(path):
    return sorted((one["custom_id"], one["response"]["body"]["choices"][0]["token_ids"]) for one in answers(path))


@pytest.fixture
def flags(checkpoint, tmp_path):
    return "run-batch", "--model", str(checkpoint("dense")), "--threads", "1", "-i", str(tmp_path / "in"), "-o"


def test_a_killed_run_is_finished_by_the_next(flags, tmp_path):
    (tmp_path / "in").write_text("\n".join(map(line, range(120))))
    assert run(*flags, tmp_path / "unbroken")[0] == 0
    output = tmp_path / "out"
    with subprocess.Popen([*COMMAND, *flags, output, "--max-num-seqs", "1"], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: output.exists() and output.read_text().count("\n") > 10)
        process.kill()
    output.write_bytes(output.read_bytes()[:-9])
    kept = output.read_text().count("\n")
    assert f"Answered {120 - kept} lines" in run(*flags, output)[1]
    assert tokens(output) == tokens(tmp_path / "unbroken") and len(tokens(output)) == 120


def test_a_file_as_people_save_it_and_bad_lines_once_each(flags, tmp_path):
    lines = [line(0), "", "{oops", line(0), line(1, max_tokens=-1), '{"custom_id": "x", "url": "/metrics"}', " "]
    (tmp_path / "in").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert "Answered 5 lines, 4 of them with an error" in run(*flags, tmp_path / "out")[1]
    assert "Answered 0 lines" in run(*flags, tmp_path / "out")[1]
    written = answers(tmp_path / "out")
    assert sorted(one["error"]["line"] for one in written if one["error"]) == [3, 4, 6]
    assert {one["custom_id"]: one["response"]["status_code"] for one in written if one["response"]} == {
        "n0": 200,
        "n1": 400,
    }


def test_an_output_that_holds_something_else_is_left_alone(flags, tmp_path):
    (tmp_path / "in").write_text(line(0))
    (tmp_path / "notes").write_text("my notes")
    assert "Choose another" in run(*flags, tmp_path / "notes")[1]
    assert "is the input" in run(*flags, tmp_path / "in")[1]
    assert ((tmp_path / "notes").read_text(), (tmp_path / "in").read_text()) == ("my notes", line(0))
