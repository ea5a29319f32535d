"""A server process that has its keys and its certificate from a config file."""

import signal
import ssl
import subprocess

import psutil
import pytest

from latentserve.service import health_check
from tests.end_to_end.servers import Client, program, serving, wait_until
from tests.service.command_line import run


def write_certificate(folder):
    certificate, key = folder / "cert.pem", folder / "key.pem"
    command = [program("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def test_https_with_a_config_file_that_sighup_reads_again(checkpoint, tmp_path):
    certificate, key = write_certificate(tmp_path)
    config = tmp_path / "team.toml"
    tls = f'ssl_certfile = "{certificate}"\nssl_keyfile = "{key}"\n'
    config.write_text(tls + '[keys.ada]\nkey = "old"\nmodels = ["tiny", "tyni"]')
    flags = "--config", config, "--dtype", "float32", "--served-model-name", "tiny"
    with serving(checkpoint("dense"), tmp_path / "log", *flags) as server:
        assert health_check.diagnose(psutil.Process(server.process.pid)) is None
        generate = "generate", "Hi", "--max-tokens", 2, "--url", server.url, "--api-key", "old"
        assert run(*generate, SSL_CERT_FILE=str(certificate))[0] == 0
        assert "set SSL_CERT_FILE" in run(*generate)[1]

        config.write_text(tls + 'max_num_seqs = 3\n[keys.ada]\nkey = "new"')
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "need a restart" in server.log.read_text())
        with Client(server.url, verify=ssl.create_default_context(cafile=certificate)) as client:
            statuses = [client.get("/v1/models", headers={"x-api-key": key}).status_code for key in ("old", "new")]
            assert (statuses, client.get("/ready").status_code) == ([401, 200], 200)
            server.process.terminate()  # with an idle connection open
            assert server.process.wait(60) == 0
    log = server.log.read_text()
    assert "Ready on https://" in log and "names the model 'tyni'" in log and "Traceback" not in log
    assert "ERROR" not in log


@pytest.mark.parametrize(
    ("certfile", "keyfile", "words"),
    [
        ("absent.pem", "key.pem", "Cannot read --ssl-certfile"),
        ("cert.pem", "other", "Cannot read --ssl-keyfile"),
        ("cert.pem", "other/key.pem", "The private key is not that of the certificate"),
        ("key.pem", "cert.pem", "--ssl-certfile takes a PEM certificate"),
    ],
)
def test_a_wrong_certificate_stops_the_start_before_a_model_is_looked_for(tmp_path, certfile, keyfile, words):
    (tmp_path / "other").mkdir()
    write_certificate(tmp_path)
    write_certificate(tmp_path / "other")
    flags = "--ssl-certfile", tmp_path / certfile, "--ssl-keyfile", tmp_path / keyfile
    status, output = run("serve", tmp_path / "no-model", "--port", 0, *flags)
    assert status == 1 and words in output
