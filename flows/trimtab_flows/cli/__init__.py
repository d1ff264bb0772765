"""The `trimtab` command, whose flags are in `parser.py`.

Imports wait until they are needed, so that Ctrl-C is handled from the start.
"""

import io
import sys

from trimtab_flows.interrupts import Interrupts

_MODULES = {"check-env": "check_env", "import": "import_logs", "data": "fetch"}
_RESUMES = "The same command resumes from the last checkpoint."
_MAY_BE_DONE = "The champion may have changed already. Look in `trimtab ui` before you repeat this."
_AFTER_CTRL_C = {
    **dict.fromkeys(("run", "stage", "arena"), _RESUMES),
    **dict.fromkeys(("promote", "rollback"), _MAY_BE_DONE),
}


def main(argv: list[str] | None = None) -> int:
    """Runs the command in `argv`, by default this process's, and returns its exit code."""
    words = sys.argv[1:] if argv is None else argv
    advice = _AFTER_CTRL_C.get("".join(words[:1]), "The same command starts again.")
    interrupts, code = Interrupts(f"Interrupted. {advice}"), 1
    try:
        if argv is None:
            interrupts.install()
            from trimtab.utils.runtime import collect_garbage_less_often

            collect_garbage_less_often()
        _run_command(words)
        code = 0
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or interrupts.has_happened:
            code = interrupts.report()
        else:
            _report(error)
    finally:
        if argv is None:
            interrupts.prepare_exit(code)
    return code


def _run_command(words: list[str]) -> None:
    from trimtab.utils.runtime import import_quickly
    from trimtab_flows.cli.parser import build_parser

    cut = words.index("--") if words[:1] == ["serve"] and "--" in words else len(words)
    arguments = vars(build_parser().parse_args(words[:cut]))
    if (name := arguments.pop("command")) == "serve":
        arguments["rest"] = words[cut + 1 :]
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may say what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    import_quickly(f"trimtab_flows.cli.{_MODULES.get(name, name)}").main(**arguments)


def _report(error: BaseException) -> None:
    """Prints an error that the user can act on, and raises any other."""
    from trimtab.errors import TrimtabError

    if not isinstance(error, TrimtabError | OSError):
        raise error
    print(f"Error: {error}", file=sys.stderr)
