class CloisterError(Exception):
    """Its message names the cause."""


class Refused(CloisterError):
    """The verifier did not accept the sandbox, or kept something back from it."""


class Withheld(CloisterError):
    """The sandbox has read data that "caller" may not have. The order was carried out, unless the message says not."""


class Denied(CloisterError):
    """A hook, a manifest, a ceiling or a file's mode stopped the order."""


class NotFound(CloisterError):
    """There is no such sandbox, file or program."""


class Paused(CloisterError):
    """The sandbox must be resumed first."""


KINDS: dict[str, type[CloisterError]] = {
    "refused": Refused,
    "withheld": Withheld,
    "denied": Denied,
    "not_found": NotFound,
    "paused": Paused,
}
