"""`latentserve run-batch`: its input, its output, and resuming a run."""

import json
import shutil
import subprocess

import pytest

from latentserve.service.cli.batch_migration import fingerprint_in_0_3
from latentserve.service.diagnostics.same_bits import write_model
from latentserve.service.engine.engines import Engines
from latentserve.service.engine.options import EngineOptions
from tests.end_to_end.repository import RELEASED
from tests.end_to_end.servers import COMMAND, wait_until
from tests.service.command_line import run


def line(number, **body):
    body = {"prompt": [3 + number % 290, 7], "max_tokens": 20, "seed": number, "return_token_ids": True} | body
    return json.dumps({"custom_id": f"n{number}", "method": "POST", "url": "/v1/completions", "body": body})


def answers(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def tokens(path):
    return sorted(
        (result["custom_id"], result["response"]["body"]["choices"][0]["token_ids"]) for result in answers(path)
    )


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
    for count in (5, 4):
        status, printed = run(*flags, tmp_path / "out")
        assert status == 1 and f"Answered {count} lines, 4 of them with an error" in printed
    written = answers(tmp_path / "out")
    assert sorted(result["error"]["line"] for result in written if result["error"]) == [3, 4, 6]
    assert {result["custom_id"]: result["response"]["status_code"] for result in written if result["response"]} == {
        "n0": 200,
        "n1": 400,
    }


def test_an_output_that_holds_something_else_is_left_alone(flags, tmp_path):
    (tmp_path / "in").write_text(line(0))
    (tmp_path / "notes").write_text("my notes")
    assert "Choose another" in run(*flags, tmp_path / "notes")[1]
    assert "is the input" in run(*flags, tmp_path / "in")[1]
    assert ((tmp_path / "notes").read_text(), (tmp_path / "in").read_text()) == ("my notes", line(0))


def test_a_whole_answer_with_no_newline_is_kept(flags, tmp_path):
    source = tmp_path / "in"
    output = tmp_path / "out"
    source.write_text(line(0))
    run(*flags, output)
    output.write_text(first := output.read_text().rstrip())
    source.write_text(f"{line(0)}\n{line(1)}")
    assert "Answered 1 lines" in run(*flags, output)[1]
    assert output.read_text().splitlines()[0] == first and len(tokens(output)) == 2


def test_another_request_or_model_stops_the_run_and_a_respelled_line_does_not(flags, tmp_path):
    source = tmp_path / "in"
    output = tmp_path / "out"
    source.write_text(line(0))
    run(*flags, output)
    before = output.read_text()
    source.write_text(json.dumps(json.loads(line(0)), sort_keys=True, separators=",:"))
    assert "Answered 0 lines" in run(*flags, output)[1]
    for text, more, words in (
        (line(0, prompt=[9]), (), "has changed"),
        (line(0), ("--dtype", "float32"), "answers from"),
    ):
        source.write_text(f"{line(1)}\n{text}")
        status, printed = run(*flags, output, *more)
        assert status == 1 and words in printed and "another output" in printed
    assert output.read_text() == before


def test_a_failed_line_is_tried_again_once_its_cause_is_mended(flags, tmp_path):
    (tmp_path / "in").write_text(f"{line(0)}\n{line(1, prompt=[5] * 40)}")
    assert run(*flags, tmp_path / "out", "--max-model-len", 32)[0] == 1
    status, printed = run(*flags, tmp_path / "out")
    assert status == 0 and "Answered 1 lines, 0 of them" in printed
    assert [name for name, _ in tokens(tmp_path / "out")] == ["n0", "n1"]


def test_an_output_of_the_first_format_resumes(flags, tmp_path):
    output = shutil.copy(RELEASED / "batch-1/answers.jsonl", tmp_path / "out")
    requests = (RELEASED / "batch-1/requests.jsonl").read_text()
    good = [result for result in answers(output) if result["custom_id"] != "refused"]
    (tmp_path / "in").write_text(requests.replace('"max_tokens": -1', '"max_tokens": 1') + line(0))
    status, printed = run(*flags, output)
    assert status == 0 and "Answered 2 lines" in printed
    assert answers(output)[:2] == good and {result["custom_id"] for result in answers(output)[2:]} == {"refused", "n0"}


def test_an_output_of_the_second_format_resumes_under_its_own_model_and_flags_alone(tmp_path):
    output = shutil.copy(RELEASED / "batch-2/answers.jsonl", tmp_path / "out")
    stored = answers(output)
    (tmp_path / "in").write_text((RELEASED / "batch-2/requests.jsonl").read_text() + line(0))
    flags = "run-batch", "--model", RELEASED / "format-1", "--threads", 1, "-i", tmp_path / "in", "-o", output
    status, printed = run(*flags, "--dtype", "float32")
    assert status == 1 and "answers from" in printed
    assert "Answered 1 lines" in run(*flags)[1]
    assert "Answered 0 lines" in run(*flags)[1]
    assert answers(output)[:2] == stored and answers(output)[2]["custom_id"] == "n0"


@pytest.mark.parametrize(
    ("kind", "fingerprint"),
    [("experts", "fp_42cc04a8a47dc1e6"), ("grouped", "fp_7e4b23d3525c48e5"), ("hybrid", "fp_a77661a584247c52")],
)
def test_the_fingerprints_that_release_0_3_gave_are_worked_out_again(tmp_path, kind, fingerprint):
    write_model(kind, tmp_path)
    options = EngineOptions(str(tmp_path), attention_backend="cpu", kv_cache_tokens=64)
    assert fingerprint_in_0_3(Engines.load(options)) == fingerprint
