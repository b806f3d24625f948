"""Sends `Endpoint`'s requests to an OpenAI-compatible server, through the `openai` package.

The server may be anyone's. It gets the key and the headers that the settings name, and nothing else
of the user's OpenAI account; and no other server gets those or the prompts.

`openai` is slow to import, so it is imported only once a client is made.
"""

import os
import re
from collections.abc import Mapping
from string import Template
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rlme.config.schema import JudgingConfig
from rlme.core import UserError, first_line
from rlme.scoring.endpoint_answers import Answer, Fault, read_response

if TYPE_CHECKING:
    from openai import OpenAI

_SHORTEST_SECRET = 4  # a shorter value would be found in any message


class EndpointClient:
    """Talks to one server, from any number of threads. It sends each request once.

    Example:
        client = EndpointClient("http://127.0.0.1:8000/v1", config.judging)
        answer = client.post_chat({"model": "my-judge", "messages": messages})
    """

    def __init__(self, url: str, settings: JudgingConfig) -> None:
        key = _read_key(settings.key_variable)
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._secrets = [key]
        for name, value in settings.headers.items():
            self._headers[name.title()] = _fill_in_header(name, value)
            self._secrets += [os.environ[variable].strip() for variable in Template(value).get_identifiers()]
        self._openai = _make_openai_client(url, settings)

    def post_chat(self, body: Mapping[str, Any]) -> Answer | Fault:
        import openai

        fields = dict(body)
        try:
            response = self._openai.chat.completions.with_raw_response.create(
                model=fields.pop("model"),
                messages=fields.pop("messages"),
                extra_body=fields,
                extra_headers={"Authorization": openai.omit, **self._headers},
            ).http_response
        except openai.APIStatusError as error:
            response = error.response
        except openai.APITimeoutError:
            return Fault("passing", "no answer within judging.timeout")
        except openai.APIConnectionError:
            return Fault("passing", "no connection")
        return read_response(response.status_code, response.text, response.headers, self._without_secrets)

    def close(self) -> None:
        self._openai.close()

    def _without_secrets(self, message: str) -> str:
        """A server may repeat a key in its complaint."""
        for secret in self._secrets:
            if len(secret) >= _SHORTEST_SECRET:
                message = message.replace(secret, "<key>")
        return message


def _make_openai_client(url: str, settings: JudgingConfig) -> "OpenAI":
    """Make a client that takes nothing from the OPENAI_* variables, and follows no redirect."""
    import httpx2
    import openai

    class ThirdPartyClient(openai.OpenAI):
        # The usual headers include OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS, and
        # no argument turns the last one off.
        @property
        def default_headers(self) -> dict[str, str | openai.Omit]:
            return {
                "Accept": "application/json",
                "Content-Type": "application/json",
                "User-Agent": f"OpenAI/Python {openai.__version__}",
            }

    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=settings.concurrency)
    try:
        http_client = httpx2.Client(
            follow_redirects=False,
            limits=limits,
            verify=urlsplit(url).scheme == "https",  # plain HTTP needs no certificates to be loaded
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"No connection can be set up ({first_line(error)}). Check $SSL_CERT_FILE and the proxy variables."
        ) from None
    return ThirdPartyClient(
        base_url=url,
        api_key="unused",  # it insists on one; `post_chat` sets or omits the header itself
        timeout=settings.timeout,
        max_retries=0,  # its own would miss a fault inside a 200, and would not be counted
        http_client=http_client,
    )


def split_name(name: str) -> tuple[str, str]:
    """Split MODEL@URL into the model and the base URL.

    No error quotes a name that may hold a secret.
    """
    match = re.fullmatch(r"(.+?)@(https?://\S+)", name)
    if not match or not _has_host(match[2]):
        raise UserError("Name a judge behind an endpoint as MODEL@URL, such as my-judge@http://127.0.0.1:8000/v1.")
    model, url = match.groups()
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query:
        raise UserError(
            "A judge's URL is saved in the run folder, so it cannot hold a password or a query. "
            "Put the key in the environment variable that judging.key_variable names."
        )
    if not _is_well_formed(url):
        raise UserError(f"The judge {name} cannot be reached, since its host or port is malformed. Mend the URL.")
    return model, url.rstrip("/").removesuffix("/chat/completions")


def _has_host(url: str) -> bool:
    try:
        return bool(urlsplit(url).hostname)
    except ValueError:
        return False


def _is_well_formed(url: str) -> bool:
    import httpx2

    try:
        host = httpx2.URL(url).raw_host.decode()
        host.encode("idna")  # as a socket would
        _ = urlsplit(url).port  # raises above 65535, which a socket would take for another port
    except (httpx2.InvalidURL, ValueError):
        return False
    return True


def _read_key(variable: str) -> str:
    """Read the key from an environment variable. It is empty for a server that needs none."""
    key = os.environ.get(variable, "").strip()
    is_visible_ascii = re.fullmatch(r"[!-~]*", key)
    if not is_visible_ascii:
        raise UserError(f"${variable} holds spaces or unusual characters. Put only the key in it.")
    return key


def _fill_in_header(name: str, template: str) -> str:
    """A header's value, with each $VARIABLE taken from the environment."""
    try:
        value = Template(template).substitute(os.environ).strip()
    except KeyError as error:
        raise UserError(f"The header {name} in judging.headers needs ${error.args[0]}. Set it.") from None
    except ValueError:
        raise UserError(
            f"The header {name} in judging.headers has a $ with no name. Write a plain one as $$."
        ) from None
    if not re.fullmatch(r"[\w-]+: [ -~]*", f"{name}: {value}", re.ASCII):
        raise UserError(f"The header {name} in judging.headers has unusual characters. Use plain ASCII on one line.")
    return value
