"""Finding keys in a request's headers."""

from starlette.datastructures import Headers

from latentserve.service.api.http.keys import Keyring
from latentserve.service.api.options import ServerOptions


def test_an_api_key_that_is_not_ascii_is_found_and_kept_out_of_the_log():
    secret = "voilà"  # its last byte, read as Latin-1, is a no-break space
    keys = Keyring(ServerOptions(api_key=[secret]).keys)
    headers = Headers(raw=[(b"x-api-key", secret.encode())])
    assert keys.find(headers).name == "api-key-1"
    assert keys.appears_in(headers["x-api-key"])
