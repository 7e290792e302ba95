"""Pick the shell statements out of a page of prose, prompts, fences and output."""

import html
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from vrepro.errors import InputError
from vrepro.importer.repair import Statement
from vrepro.text import decode_text

MOST_LINES = 150_000
LONGEST_STATEMENT = 100_000
MOST_STATEMENTS = MOST_OPERATORS = 5000

_MOST_SPANS = 200

_COLOUR = re.compile(r"\x1b\[[0-?]{0,40}[@-~]")
_ENTITY = re.compile(r"&(?:quot|apos|amp|lt|gt|nbsp|[lr][sd]quo|[mn]dash|times|#\d{2,4}|#x[\da-fA-F]{2,4});")
FENCE = re.compile(r"[\s>]*(?:[-*] |\d+\. )?(?:`{3,}|~{3,}) {0,8}([\w+-]{0,20})[^`]{0,2000}$")
_FENCED_COMMAND = re.compile(r"^ *```(?=(?:vllm|export|docker|lm_eval|python3? -m) |[A-Z_]+=)")
_OTHER_LANGUAGES = {"python", "py", "json", "diff", "cpp", "c++", "toml"}
_MARGIN = re.compile(r"\s*(?:>(?: +|$))*")
_PROMPT = re.compile(
    r"""(?:\([\w.-]{1,40}\)\ ?)?                          # a virtual environment
        (?:[\w.-]{1,60}@[\w.-]{1,80}                      # user@host: with no sign after it, and fish
             (?::(?:\ ?[~/][\w/.~-]{0,200})?|\ [~/][\w/.~-]{0,200}(?:\ \(\S+\))?>)\ +(?=[A-Za-z])
          |➜\ \ (?!(?:export|docker|python3?|pytest|sudo|env)\ (?!git:))   # oh-my-zsh
             [\w.~/-]{1,80}\ (?!serve\ |bench\ |-)(?:git:\(\S{1,100}\)\ )?(?:✗\ )?
          |➜\ [\w.~/-]{1,80}\ git:\(\S{1,100}\)\ (?:✗\ )?|[╰└]─*\ ?[$\#❯➤>]\ ?
          |(?:[\w.-]{1,60}@[\w.-]{1,80}[^\n$\#%]{0,200}   # user@host:folder
             |\[[^\]]{1,200}\]|(?:ba|z)?sh-[\d.]+|[~/][\w/.~-]{0,200}\ ?)[$\#%]\ ?(?![({])
          |[$%❯➜›»λ]\ +|PS\ [^>]{1,200}>\ |!(?=[a-zA-Z])|\$(?=vllm\ |export\ |docker\ ))""",
    re.VERBOSE,
)
_CODE_LINE = re.compile(
    r"(?:[-*] +|\d+\. +)?(?:(`{1,3})([^`]+)\1\.?|(?:<pre>)?<code>(.*?)(?:</code>.*)?)\s*$"
)
_LABEL = re.compile(r"^(?: *(?:[-*]|\d+\.) +)?(?:[\w *]{1,60}:\** +)?")  # "1. Command: vllm serve"
_CODE_SPAN = re.compile(r"`([^`\n]{1,4000})`")
WRAPPERS = (
    *("env", "sudo", "nohup", "time", "exec", "command", "timeout", "setsid", "stdbuf", "nice", "numactl"),
    *("taskset", "srun", "uv", "uvx", "poetry", "conda", "micromamba", "rocprof", "rocprofv3", "nsys"),
    *("unbuffer", "ionice", "apptainer", "singularity", "kubectl", "gdb", "rocgdb", "py-spy", "chrt"),
)
_COMMANDS = (
    *WRAPPERS,
    *("vllm", "lm[_-]eval", r"python[\d.]*", "docker", "podman", "nerdctl", "bash", "sh", "eval", "export"),
    *("unset", "declare", "local", "readonly", "set", "source", "cd", "curl", "echo", "printf", "cat"),
    *("pip3?", "mkdir", "rm", "sleep", "kill", "wait", "read", "tee", "ulimit", "test", "git", "shift"),
    *("trap", "pytest", "exit", "return", "ray", "patch", "sed"),
)
_STARTS_A_COMMAND = re.compile(
    r"[({]? ?(?:[A-Za-z_]\w*\+?=|\"?\$[{A-Za-z]|\[\[? |\(\(.*\)\)|[.:] "
    rf"|(?:[\w.~${{}}/-]{{0,200}}/)?(?:{'|'.join(_COMMANDS)})(?:\s|\\|$))"
)
_STRUCTURE = re.compile(
    r"""(?:if|elif|while|until|for)\ .*(?:;\ *(?:then|do)\b|[\]}"\d)]\ *;?\ *$)
       |(?:then|do|else)(?:$|\ +\S+[\ =])
       |(?:fi|done|esac|[{}()])(?:\ *$|\ *[;&|<>\#]|\ +\d>)
       |(?:function\ +[\w-]+|[\w-]+\ *\(\))\ *(?:\(\)\ *)?(?:\{.*)?$
       |case\ .*\ in\b|;;$|[\w*"'./-]{1,80}(?:\ ?\|\ ?[\w*"'./-]{1,80}){0,20}\)
          (?:\ *$|\ +\#|.*;;|\ +(?:export\ )?[A-Z_]{2,}\+?=)""",
    re.VERBOSE,
)
_FED_A_HEREDOC = re.compile(r"[a-z][^<]{0,200} <<-?['\"]?[A-Z]")
_FUNCTION = re.compile(r"(?:function +([\w-]+)|([\w-]+) *\(\))")
_MATTERS = re.compile(r"\bvllm\b|lm[_-]eval|^pytest |^export |^(?:sudo )?docker ")
_OPTION = re.compile(r"(?:--?|[—–]-?)[A-Za-z]")
_SENTENCE = re.compile(r"[A-Z][a-z']*[,:]? [^=\\]*$|[\w ]+:$|[^\\]*\b(?:INFO|WARNING|ERROR)\b")
_OPEN_END = ("&&", "||", "|")


class SourceLine(NamedTuple):
    number: int
    text: str
    length: int = 1  # in lines of the page


def readings(text: str) -> Iterator[list[SourceLine]]:
    """The page's statements; then, for a page where those launch nothing, bolder readings of it."""
    lines = [line[: 2 * LONGEST_STATEMENT] for line in text.split("\n")]
    yield _statements(lines)
    # `#` is root's prompt as well as a comment, and `+` is the shell's trace.
    yield _statements([re.sub(r"^\s*(?:#|\++) ?(?=\S)", "", line) for line in lines])
    spans = ((number, span[1]) for number, line in enumerate(lines, 1) for span in _CODE_SPAN.finditer(line))
    commands = islice(((number, span) for number, span in spans if _MATTERS.search(span)), _MOST_SPANS)
    yield [SourceLine(number, found.text) for number, span in commands for found in _statements([span])]
    yield _statements([re.sub(_LABEL, "", line) for line in lines])


def code_lines(lines: list[str]) -> set[int]:
    """The numbers of the lines that shell statements take up."""
    try:
        found = _statements(lines)
    except InputError:
        return set()
    return {number for one in found for number in range(one.number, one.number + one.length)}


def script_statements(script: str, line: int) -> list[SourceLine]:
    """The statements of a script given as an argument, as to `bash -c`."""
    return [SourceLine(line, found.text) for found in _statements(script.split("\n"))]


def page_text(data: bytes) -> str:
    text = decode_text(data)
    if text.count("\n") > MOST_LINES:
        raise InputError(
            f"the paste is over the limit of {MOST_LINES:,} lines; keep the part with the command"
        )
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), _COLOUR.sub("", text))


def _statements(lines: list[str]) -> list[SourceLine]:
    found: list[SourceLine] = []
    functions: set[str] = set()
    budget = 4 * sum(map(len, lines)) + 4 * len(lines) + 1000  # unclosed quotes are read more than once
    index, operators, language = 0, 0, None
    while index < len(lines):
        if not lines[index]:
            index += 1
            continue
        if fence := FENCE.match(lines[index]):
            language = fence[1].lower() if language is None else None
        start = "" if fence or language in _OTHER_LANGUAGES else _without_prompt(lines[index])
        if fence and (glued := _FENCED_COMMAND.match(lines[index])):
            start, language = lines[index][glued.end() :], ""
        name = start.partition(" ")[0].rstrip(";")
        is_command = _STARTS_A_COMMAND.match(start) or name in functions or _FED_A_HEREDOC.match(start)
        if not (is_command or _STRUCTURE.match(start[:2000])):
            index += 1
            continue
        if function := _FUNCTION.match(start):
            functions.add(function[1] or function[2])
        statement, end = _read_statement(lines, index, start)
        budget -= sum(map(len, lines[index:end])) + end - index
        operators += statement.operators
        if budget < 0 or len(found) >= MOST_STATEMENTS or operators > MOST_OPERATORS:
            raise InputError("the paste holds too much shell code; paste only the commands that start vLLM")
        if not statement.quote and not statement.depth:
            end = _after_heredocs(lines, end, statement)
            found.append(SourceLine(index + 1, statement.text, end - index))
            index = end
        elif _MATTERS.search(start) and re.search(r"^export |=|\s-", statement.text):
            what = f"quote ({statement.quote})" if statement.quote else "parenthesis"
            raise InputError(f"line {index + 1}: a {what} is never closed; is the paste cut short?")
        else:
            index += 1
    return found


def _without_prompt(line: str) -> str:
    line = line[_margin(line) :]
    if line[:1] in "`<-*123456789" and (code := _CODE_LINE.match(line[:4000].rstrip())):
        line = (code[2] or code[3] or "").strip()
    prompt = _PROMPT.match(line)
    return line[prompt.end() if prompt else 0 :].lstrip(" \t\u00a0\u200b\ufeff")


def _margin(line: str) -> int:
    margin = _MARGIN.match(line)
    return margin.end() if margin else 0


def _read_statement(lines: list[str], index: int, start: str) -> tuple[Statement, int]:
    statement, end, size = Statement(index + 1), index + 1, len(start)
    in_a_quotation = lines[index].lstrip().startswith(">") or bool(_PROMPT.match(lines[index]))
    text = start
    while True:
        if size > LONGEST_STATEMENT:
            if _MATTERS.search(start[:200]):
                raise InputError(f"line {index + 1}: a command is over {LONGEST_STATEMENT:,} characters long")
            return Statement(index + 1, quote="'"), end
        statement.add(text)
        if statement.quote or statement.depth:
            if end >= len(lines) or (FENCE.match(lines[end]) and statement.quote != "'"):
                return statement, end
            following = end
            text = lines[end].removeprefix("> ") if in_a_quotation else lines[end]
        elif statement.heredocs or (following := _continuation(lines, end, statement)) < 0:
            return statement, end
        else:
            text = lines[following]
            # A margin's `>` is a prompt or a quotation; alone in a script it redirects.
            text = text[_margin(text) :] if in_a_quotation or _OPTION.match(text, _margin(text)) else text
        end, size = following + 1, size + len(text) + 1


def _continuation(lines: list[str], index: int, statement: Statement) -> int:
    """The index of the line that carries the statement on, or -1. Blank lines and comments may intervene."""
    ending = "".join(statement.pieces[-4:]).rstrip()
    for following in range(index, min(index + 20, len(lines))):
        text = lines[following][_margin(lines[following]) :].rstrip()
        if FENCE.match(lines[following]):
            return -1
        if not text or text[0] == "#":
            continue
        if _OPTION.match(text):  # nothing but a continuation starts so, even if its backslash was lost
            return following if statement.continued or (following - index < 2 and ending[-1:] != "&") else -1
        if not (statement.continued or ending.endswith(_OPEN_END)):
            return -1
        launches = re.search(r"vllm (?:serve|bench)|api_server|lm[_-]eval", "".join(statement.pieces[:400]))
        fresh = _PROMPT.match(text) or (_STARTS_A_COMMAND.match(text) and " " in text.rstrip("\\ "))
        stray = statement.continued and launches and following > index and fresh and text[0] not in '"$'
        return -1 if stray or _SENTENCE.match(text[:500]) else following
    return -1


def _after_heredocs(lines: list[str], index: int, statement: Statement) -> int:
    if re.search(r"\.sh\b|(?:^|\s)(?:ba)?sh(?: -\w+)?$", statement.text):
        return index  # its body is a script, and is read like the rest
    for delimiter in statement.heredocs:
        while index < len(lines) and lines[index].strip() != delimiter:
            index += 1
    return index
