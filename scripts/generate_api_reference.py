"""Writes docs/api-reference.md from the public protos' comments. With --check, fails if the committed page differs."""

import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
    ServiceDescriptorProto,
)
from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
PAGE = ROOT / "docs/api-reference.md"
PACKAGE = "baton.v1"
HEAD = f"""\
# `{PACKAGE}` reference

<!-- Written by scripts/generate_api_reference.py from the comments in protos/. -->

Every method, message and field. [The API](api.md) has the metadata, limits and errors.
"""

# protoc finds a comment by the field numbers and indices that lead to its subject from the file's descriptor.
Place = tuple[int, ...]
Comments = dict[Place, str]


def compile_protos() -> Sequence[FileDescriptorProto]:
    sources = sorted(map(str, PROTOS.joinpath(*PACKAGE.split(".")).glob("*.proto")))
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "descriptors")
        if protoc.main(["protoc", f"-I{PROTOS}", "--include_source_info", f"--descriptor_set_out={output}", *sources]):
            sys.exit("protoc failed")
        return FileDescriptorSet.FromString(output.read_bytes()).file


def sections(file: FileDescriptorProto) -> Iterator[str]:
    comments = {
        tuple(location.path): " ".join(f"{location.leading_comments} {location.trailing_comments}".split())
        for location in file.source_code_info.location
    }
    for index, service in enumerate(file.service):
        yield service_section(service, (file.SERVICE_FIELD_NUMBER, index), comments)
    for index, message in enumerate(file.message_type):
        yield message_section(message, (file.MESSAGE_TYPE_FIELD_NUMBER, index), comments)
    for index, enum in enumerate(file.enum_type):
        yield enum_section(enum, (file.ENUM_TYPE_FIELD_NUMBER, index), comments)


def service_section(service: ServiceDescriptorProto, place: Place, comments: Comments) -> str:
    rows = []
    for index, method in enumerate(service.method):
        reply = ("stream of " if method.server_streaming else "") + link(method.output_type)
        comment = comments[*place, service.METHOD_FIELD_NUMBER, index]
        rows.append((f"`{method.name}`", link(method.input_type), reply, comment))
    return section(service.name, comments[place], ("Method", "Request", "Reply", "Meaning"), rows)


def message_section(message: DescriptorProto, place: Place, comments: Comments) -> str:
    if message.enum_type or not all(nested.options.map_entry for nested in message.nested_type):
        sys.exit(f"{message.name} has a nested type, which the reference cannot show; declare it at the top level.")
    rows, notes = [], {}
    for index, field in enumerate(message.field):
        name = f"`{field.name}`"
        if field.HasField("oneof_index") and not field.proto3_optional:
            oneof = message.oneof_decl[field.oneof_index].name
            name += f" (`{oneof}`)"
            comment = comments[*place, message.ONEOF_DECL_FIELD_NUMBER, field.oneof_index]
            notes[oneof] = f"Only one field of `{oneof}` can be set. {comment}"
        rows.append((name, type_of(field, message), comments[*place, message.FIELD_FIELD_NUMBER, index]))
    text = " ".join([comments[place], *notes.values()]).strip()
    return section(message.name, text, ("Field", "Type", "Meaning"), rows)


def enum_section(enum: EnumDescriptorProto, place: Place, comments: Comments) -> str:
    rows = [(f"`{value.name}`", comments[*place, enum.VALUE_FIELD_NUMBER, i]) for i, value in enumerate(enum.value)]
    return section(enum.name, comments[place], ("Value", "Meaning"), rows)


def type_of(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    for entry in message.nested_type:
        if field.type_name == f".{PACKAGE}.{message.name}.{entry.name}":
            return "map from {} to {}".format(*(type_of(part, entry) for part in entry.field))
    name = link(field.type_name) if field.type_name else field.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.label == field.LABEL_REPEATED:
        return f"list of {name}"
    return f"optional {name}" if field.proto3_optional else name


def link(type_name: str) -> str:
    name = type_name.removeprefix(f".{PACKAGE}.")
    return f"[{name}](#{name.lower()})"


def section(title: str, text: str, heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"

    table = f"\n{line(heads)}{'|---' * len(heads)}|\n{''.join(map(line, rows))}" if rows else ""
    return f"\n## {title}\n\n{text}\n{table}"


def main() -> None:
    page = HEAD + "".join(text for file in compile_protos() for text in sections(file))
    if "--check" not in sys.argv:
        PAGE.write_text(page)
    elif PAGE.read_text() != page:
        sys.exit("docs/api-reference.md does not match protos/; run `make generated`.")


if __name__ == "__main__":
    main()
