"""Follow a script's variables to its commands, on tree-sitter's bash syntax tree. Nothing is run."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from vrepro.errors import InputError
from vrepro.importer.conditions import Test, Truth, all_of, any_of, fits, negated
from vrepro.importer.page import SourceLine
from vrepro.importer.words import LONGEST_VALUE, Word, expand, joined

_MOST_WORK = 1_000_000  # characters expanded: loops and functions multiply them
_DEEPEST = 60
_BASH = Language(tree_sitter_bash.language())
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL | re.ASCII)
_NEEDS_NO_END = re.compile(r"(?:[;&|{(]|(?:^|[ ;])(?:then|do|else)|^case .* in|^[^(]*\)|\(\)|^function \S+)$")
_OPENS_A_BLOCK = re.compile(r"(?:[{(]|(?:^|[ ;])(?:then|do|else))$")
_MATTERS = re.compile(
    r"vllm (?:serve|bench) .*-|api_server|lm[_-]eval .*-|\bexport \w+=|docker run -|; (?:then|do) :;$"
)
_OPENER = re.compile(r"^(?:if|for|while|until|case|function) |\(\)|^[{(]")
_CLOSER = re.compile(r"(?:fi|done|esac)\b|[})]")
_LOOPS = {"while_statement", "c_style_for_statement"}
_EXPRESSIONS = {"test_command", "binary_expression", "unary_expression", "parenthesized_expression"}
_ARITHMETIC = re.compile(r"\(\((.*)\)\)", re.DOTALL)
_SEARCH = re.compile(r"(?:echo|printf '%s\\n') [^|]+\| *grep -([xF]*q[xF]*) (?:-- )?(\S+)")
_READS = re.compile(r"\$\{?([A-Za-z_]\w*)(?![\w]|:?[-=+])", re.ASCII)
_DECLARATIONS = {"export", "declare", "typeset", "local", "readonly"}


class Command(NamedTuple):
    line: int
    words: list[Word]
    prefix: dict[str, Word]  # the NAME=value words before it


@dataclass
class Shell:
    on_command: Callable[["Shell", Command], None]
    variables: dict[str, list[Word]] = field(default_factory=dict)
    exported: dict[str, None] = field(default_factory=dict)  # in order
    image: Word | None = None  # of the container that this shell is in
    depth: int = 0
    work: list[int] = field(default_factory=lambda: [0])  # shared with the shells that it starts
    given: dict[str, list[Word]] = field(default_factory=dict)  # by the user; each replaces an unknown value
    taken_as_empty: dict[str, None] = field(default_factory=dict)  # unset, and read by a condition
    in_branch: int = 0  # how many branches that are known to be taken enclose the current statement
    has_left: bool = False  # the function or the script
    _functions: dict[str, tuple[Node, list[SourceLine]]] = field(default_factory=dict)
    _rows: list[SourceLine] = field(default_factory=list)
    _condition: int = 0  # the line of the undecided test that the current statement depends on
    _export_all: bool = False

    def environment(self) -> dict[str, Word]:
        return {name: joined(self.variables[name]) for name in self.exported if name in self.variables}

    def child(self, environment: dict[str, Word], image: Word | None) -> "Shell":
        variables = {name: [value] for name, value in environment.items()}
        shared = self.work, self.given, self.taken_as_empty
        variables = self.given | variables
        return Shell(self.on_command, variables, dict.fromkeys(environment), image, self.depth + 10, *shared)

    @property
    def is_on_a_known_branch(self) -> bool:
        return bool(self.in_branch) and not self._condition

    def run(self, statements: list[SourceLine]) -> None:
        # The grammar can join two lines into one command, so each gets an explicit end; and a block
        # whose lines were all dropped as output needs a body.
        ended = [
            SourceLine(number, f"{text} :;" if _OPENS_A_BLOCK.search(text[-8:]) else text)
            if _NEEDS_NO_END.search(text if len(text) < 200 else f"({text[-8:]}")
            else SourceLine(number, f"{text} ;")
            for number, text, _ in statements
            if text
        ]
        whole = self._parse(ended)
        if not whole.has_error:
            self._walk_rows(whole, ended)
            return
        # Some line is prose after all. Take one statement or block at a time, so that it spoils no other.
        start = 0
        while start < len(ended):
            number, text, _ = ended[start]
            ends = [start + 1]
            if _OPENER.search(text[:200]):
                ahead = range(start + 1, min(len(ended), start + 500))
                ends += [index + 1 for index in ahead if _CLOSER.match(ended[index].text)]
            for end in ends:
                if not (tree := self._parse(ended[start:end])).has_error:
                    self._walk_rows(tree, ended[start:end])
                    break
            else:
                if _MATTERS.search(text[:2000]):
                    raise InputError(f"line {number}: not valid shell; check its quotes, brackets and blocks")
                end = start + 1
            start = end

    def call_functions(self) -> None:
        """For a paste that defines how to start vLLM but leaves the call out."""
        for name in list(self._functions):
            self._walk_rows(*self._functions[name])

    def _parse(self, lines: list[SourceLine]) -> Node:
        source = "".join(f"{line.text}\n" for line in lines).encode(errors="replace")
        self._spend(len(source) // 4)
        return Parser(_BASH).parse(source).root_node

    def _spend(self, work: int) -> None:
        self.work[0] += work + 10
        if self.work[0] > _MOST_WORK or self.depth > _DEEPEST:
            raise InputError("the script is too long or too deeply nested to follow; paste the plain command")

    def _walk_rows(self, node: Node, lines: list[SourceLine]) -> None:
        outer = self._rows
        self._rows = [line for line in lines for _ in range(line.text.count("\n") + 1)]
        self._spend(len(self._rows))
        self._walk(node)
        self._rows = outer

    def _line(self, node: Node) -> int:
        return self._rows[min(node.start_point[0], len(self._rows) - 1)].number

    def _walk(self, node: Node, more: Iterable[Node] = ()) -> Truth:
        """Returns whether the statement succeeds, if it is a test that can be decided."""
        if self.has_left:
            return None
        self.depth += 1
        self._spend(0)
        condition, children, truth = self._condition, node.named_children, None
        if _is_test(node):
            truth = self._test(node)
        elif node.type in ("command", "declaration_command", "unset_command", "variable_assignments"):
            self._simple(node, [*node.children, *more])
            truth = None if node.type == "command" else True
        elif node.type == "variable_assignment":
            self._simple(node, [node])
            truth = None if "$(" in _source(node) else True
        elif node.type == "redirected_statement":
            # The grammar files the arguments that follow a redirection under it.
            late = [word for child in children for word in child.children_by_field_name("destination")[1:]]
            truth = self._walk(children[0], late)
        elif node.type == "function_definition":
            self._functions[_source(children[0])] = (
                children[-1],
                [SourceLine(row.number, "") for row in self._rows],
            )
        elif node.type == "for_statement":
            self._loop(node)
        elif node.type == "if_statement":
            self._if(node)
        elif node.type == "case_statement":
            self._case(node)
        elif node.type == "list":
            truth = self._list(node, more)
        elif node.type == "pipeline" and (search := _SEARCH.fullmatch(_source(node))):
            truth = self._search(children[0], search[1], search[2])
        elif node.type == "negated_command":
            truth = negated(self._walk(children[0]))
        elif node.type == "subshell":
            saved = dict(self.variables), dict(self.exported)
            for child in children:
                self._walk(child)
            self.variables, self.exported = saved
        elif node.type != "file_redirect":
            if node.type in _LOOPS:
                self._condition = self._line(node)
            for child in children:
                if child.type != "command_substitution":
                    truth = self._walk(child, more if child == children[-1] else ())
            truth = truth if node.type == "compound_statement" else None
        self._condition = condition
        self.depth -= 1
        return truth

    def _branch(self, body: Iterable[Node], is_taken: Truth, test: Node, more: Iterable[Node] = ()) -> Truth:
        if is_taken is False:
            return None
        outer, truth = self._condition, None
        self._condition = outer if is_taken else self._line(test)
        self.in_branch += 1
        for statement in body:
            truth = self._walk(statement, more)
        self.in_branch -= 1
        self._condition = outer
        return truth

    def _list(self, node: Node, more: Iterable[Node]) -> Truth:
        left, right = node.named_children[0], node.named_children[-1]
        first = self._walk(left)
        if any(child.type == "||" for child in node.children):
            return any_of([first, self._branch([right], negated(first), node, more)])
        if not _has_a_test(left):  # as in `cd x && vllm serve`: a plain command is taken to succeed
            return all_of([None, self._walk(right, more)])
        return all_of([first, self._branch([right], first, node, more)])

    def _if(self, node: Node) -> None:
        is_done: Truth = False
        for clause in [node, *(child for child in node.children if child.type.endswith("_clause"))]:
            parts = [part for part in clause.children if not part.type.endswith("_clause")]
            then = next((at for at, part in enumerate(parts) if part.type == "then"), 0)
            holds = [True, *(self._walk(part) for part in parts[:then] if part.is_named)][-1]
            body = [part for part in parts[then:] if part.is_named]
            self._branch(body, all_of([negated(is_done), holds]), node)
            if is_done := any_of([is_done, holds]):
                return

    def _case(self, node: Node) -> None:
        value = self._tested("".join(map(_source, node.children_by_field_name("value"))))
        is_done: Truth = False
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = [part for part in item.children_by_field_name("value") if part.is_named]
            holds = any_of(fits(value, self._tested(source), source) for source in _words(patterns))
            body = [part for part in item.named_children if part not in patterns]
            self._branch(body, all_of([negated(is_done), holds]), node)
            if is_done := any_of([is_done, holds]):
                return

    def _test(self, node: Node) -> Truth:
        if sum_ := _ARITHMETIC.fullmatch(_source(node)):
            value = self._tested(f"$(({sum_[1]}))", re.findall(r"[A-Za-z_]\w*", sum_[1]))
            return None if value.unknown else value.text != "0"
        first, *rest = _words(_operands(node))
        if first in ("true", "false"):
            return first == "true"
        sources = rest if first == "test" else rest[:-1]
        return Test(sources, self._tested, is_double=first == "[[", names=self.variables).truth()

    def _search(self, printer: Node, options: str, source: str) -> Truth:
        """`echo WORDS | grep -q WORD`, with which scripts look into their own arguments."""
        printed, wanted = self._expand(_words(printer.children)[1:]), self._tested(source)
        if joined([*printed, wanted]).unknown or not re.fullmatch(r"[\w-]+", wanted.text):
            return None
        return any(
            word.text == wanted.text if "x" in options else wanted.text in word.text for word in printed
        )

    def _tested(self, source: str, bare_names: Iterable[str] = ()) -> Word:
        """A word of a condition, in which an unset variable is empty."""
        read = [*_READS.findall(source), *bare_names]
        unset = {name: [Word("")] for name in read if name not in self.variables}
        self.taken_as_empty |= dict.fromkeys(unset)
        if re.fullmatch(r'"?\$\{?\d\}?"?', source) and not self.variables.get("@"):
            self.taken_as_empty[source.strip('"${}')] = None
            return Word("")
        value = joined(expand(source, ChainMap(unset, self.variables), split=False))
        self._spend(len(source) + len(value.text))
        return value

    def _loop(self, node: Node) -> None:
        name, body = node.child_by_field_name("variable"), node.child_by_field_name("body")
        values = self._expand(_words(node.children_by_field_name("value")))
        for value in values if name and body else ():
            assert name and body
            self.variables[_source(name)] = [value]
            self._walk(body)

    def _expand(self, sources: list[str], split: bool = True) -> list[Word]:
        words = []
        for source in sources:
            fields = expand(source, self.variables, split=split)
            self._spend(len(source) + sum(len(word.text) + 1 for word in fields))
            words += fields
        return words

    def _simple(self, node: Node, parts: list[Node]) -> None:
        sources = _words(part for part in parts if not part.type.endswith("redirect"))
        arrays = {_source(part): part.children[-1] for part in parts if part.type == "variable_assignment"}
        count = next((i for i, source in enumerate(sources) if not _ASSIGNMENT.match(source)), len(sources))
        assignments, rest = sources[:count], sources[count:]
        if rest and rest[0] in _DECLARATIONS:
            exports = (rest[0] == "export" and "-n" not in rest) or any(re.match(r"-\w*x", s) for s in rest)
            for index, source in enumerate(rest[1:], 1):
                if source in ("vllm", "python", "python3", "lm_eval", "export") and rest[index + 1 :]:
                    if source == "export":
                        continue
                    # The line break before the command was lost.
                    self.on_command(self, Command(self._line(node), self._expand(rest[index:]), {}))
                    return
                name = self._assign(source, arrays) if _ASSIGNMENT.match(source) else source
                if exports:
                    self.exported[name] = None
                elif rest[0] == "export":
                    self.exported.pop(name, None)
        elif rest[:1] == [":"]:  # : "${NAME:=default}"
            for source in rest:
                if default := re.match(r'"?\$\{([A-Za-z_]\w*):?=', source, re.ASCII):
                    self._assign(f"{default[1]}={source}", {})
        elif not rest:
            for source in assignments:
                self._assign(source, arrays)
        else:
            words = self._expand(rest)
            saved = dict(self.variables), dict(self.exported), self._condition
            self._spend(len(self.variables) // 10)
            self._condition = 0
            names = [self._assign(source, arrays) for source in assignments]
            prefix = {name: joined(self.variables[name]) for name in names}
            self.variables, self.exported, self._condition = saved
            if words:
                self._command(Command(self._line(node), words, prefix))

    def _assign(self, source: str, arrays: dict[str, Node]) -> str:
        name, _, text = source.partition("=")
        name, appends = name.removesuffix("+"), name.endswith("+")
        before = self.variables.get(name, []) if appends else []
        if source in arrays and arrays[source].type == "array":
            value = before + self._expand(_words(arrays[source].named_children))
        else:
            parts = [*before[:1], joined(self._expand([text], split=False))]
            value = [joined(parts)._replace(text="".join(part.text for part in parts))]
        self._spend(len(value) + (LONGEST_VALUE if len(joined(value).text) > LONGEST_VALUE else 0))
        if self._condition and value != self.variables.get(name):
            reason = f"${name} depends on the condition in line {self._condition}"
            value = [Word(f"${name}", (reason,), is_conditional=True)]
        if name in self.given and joined(value).unknown:
            value = self.given[name]
        self.variables[name] = value
        if self._export_all:
            self.exported[name] = None
        return name

    def _command(self, command: Command) -> None:
        name, *arguments = (word.text for word in command.words)
        if name == "return" and self.is_on_a_known_branch:
            self.has_left = True
        elif name == "unset":
            for variable in arguments:
                if self._condition and variable in self.variables:
                    self._assign(f"{variable}=", {})
                    continue
                self.variables.pop(variable, None)
                self.exported.pop(variable, None)
        elif name == "set" and arguments and re.fullmatch(r"[-+][a-z]*a[a-z]*", arguments[0]):
            self._export_all = arguments[0][0] == "-"
        elif name in self._functions and name != "vllm":  # a function of that name only says how to reach it
            outer = self.variables.get("@", []), dict(self.exported)
            self.variables |= {"@": command.words[1:]} | {key: [word] for key, word in command.prefix.items()}
            self.exported |= dict.fromkeys(command.prefix)
            self._walk_rows(*self._functions[name])
            self.variables["@"], self.has_left = outer[0], False
            for key in command.prefix.keys() - outer[1].keys():
                self.exported.pop(key, None)
        else:
            self.on_command(self, command)


def _is_test(node: Node) -> bool:
    if node.type == "command":
        return _source(node.children[0]) in ("test", "[", "true", "false")
    is_group = node.type in ("subshell", "compound_statement")
    return node.type == "test_command" or (is_group and bool(_ARITHMETIC.fullmatch(_source(node))))


def _has_a_test(node: Node) -> bool:
    if node.type in ("list", "negated_command"):
        return any(map(_has_a_test, node.named_children))
    return _is_test(node.named_children[0] if node.type == "redirected_statement" else node)


def _operands(node: Node) -> list[Node]:
    found, ahead = [], [node]
    while ahead:
        if (one := ahead.pop()).type in _EXPRESSIONS or one is node:
            ahead += reversed(one.children)
        else:
            found.append(one)
    return found


def _source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _words(nodes: Iterable[Node]) -> list[str]:
    """Each word's source. The grammar splits some words, such as $A-$B, into nodes that touch."""
    words: list[str] = []
    end = -1
    for node in nodes:
        if node.start_byte == end:
            words[-1] += _source(node)
        else:
            words.append(_source(node))
        end = node.end_byte
    return words
