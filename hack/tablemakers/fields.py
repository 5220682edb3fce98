"""Reads the fields of Kubernetes' kinds from its Go types.

An API server's OpenAPI document would not do, as it lacks the configuration files.
"""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .table import Table

# Every kind of these packages is read, and of k8s.io/api's stable ones.
OTHER_APIS = [
    "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1",
    "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1",
]
CONFIG_FILES = [
    ("k8s.io/kubelet/config/v1beta1", "KubeletConfiguration"),
    ("k8s.io/apiserver/pkg/apis/audit/v1", "Policy"),
    ("k8s.io/apiserver/pkg/apis/apiserver/v1alpha1", "AuthenticationConfiguration"),
    ("k8s.io/apiserver/pkg/apis/apiserver/v1beta1", "AuthenticationConfiguration"),
    ("k8s.io/apiserver/pkg/apis/apiserver/v1", "AuthenticationConfiguration"),
]
SCALARS = {
    "string": "text",
    "[]byte": "text",
    "bool": "boolean",
    "float64": "number",
    **{f"{sign}int{bits}": "integer" for sign in ("", "u") for bits in ("", 16, 32, 64)},
}
# These types decode themselves. Any other that does may hold anything.
DECODED = {
    "Duration": "duration",
    "Time": "text",
    "MicroTime": "text",
    "IntOrString": "text|integer",
    "TimeOrMetaDuration": "duration|integer",
    "Quantity": "text|number",
    "QuantityValue": "text|number",
}
SKIPPED_FILES = re.compile(r"(_test|\.pb|_generated)\.go$|/zz_")
COMMENT = re.compile(r"^\s*(/\*.*?\*/|//[^\n]*)", re.M | re.S)
IMPORT = re.compile(r'^(?:import|\t) ?(?:(\w+) )?"(k8s\.io/\S+)"', re.M)
TYPE = re.compile(r"^type (\w+) (?:= )?(?:struct ?\{(\}|.*?^\})|(\S+))", re.M | re.S)
FIELD = re.compile(r"\t(?:(\w+) +)?([^\s`]+) *(?:`(.*)`)? *(?://.*)?")


@dataclass
class GoType:
    package: str
    name: str
    imports: dict[str, str]
    # A type is a struct with a body, or is defined as another type.
    body: str
    defined_as: str
    decodes_itself: bool = False

    @property
    def section(self) -> str:
        """Such as apps/v1.Deployment: the first label of the API group, the version and the name."""
        *_, group, version = (part for part in self.package.split("/") if part not in ("api", "config"))
        return f"{group}/{version}.{self.name}"


class Sources:
    """The newest patch release of one minor version."""

    def __init__(self, clones: Path, minor: int) -> None:
        self.clones = clones
        self.minor = minor

    def git(self, repository: str, *words: str) -> str:
        clone = self.clones / repository
        if not clone.exists():
            url = f"https://github.com/kubernetes/{repository}"
            subprocess.run(["git", "clone", "--bare", url, clone], check=True)
        return subprocess.check_output(["git", "-C", clone, *words], text=True)

    @cache
    def tag(self, repository: str) -> str:
        tags = self.git(repository, "tag", "--sort=v:refname", "--list", f"v0.{self.minor}.*")
        released = [tag for tag in tags.split() if "-" not in tag]
        if not released:
            raise SystemExit(f"{self.clones / repository} has no release of 1.{self.minor}: fetch its tags")
        return released[-1]

    def stable_apis(self) -> list[str]:
        folders = self.git("api", "ls-tree", "-rd", "--name-only", self.tag("api")).split()
        return [f"k8s.io/api/{folder}" for folder in folders if re.fullmatch(r"\w+/v\d+", folder)]

    @cache
    def types(self, package: str) -> dict[str, GoType]:
        _, repository, folder = package.split("/", 2)
        tag = self.tag(repository)
        paths = self.git(repository, "ls-tree", "--name-only", tag, f"{folder}/").split()
        types, decoders = {}, []
        for path in paths:
            if path.endswith(".go") and not SKIPPED_FILES.search(path):
                code = COMMENT.sub("", self.git(repository, "show", f"{tag}:{path}"))
                imports = {alias or Path(target).name: target for alias, target in IMPORT.findall(code)}
                for name, body, defined_as in TYPE.findall(code):
                    types[name] = GoType(package, name, imports, body, defined_as)
                decoders += re.findall(r"^func \(\w+ \*?(\w+)\) UnmarshalJSON\(", code, re.M)
        for name in decoders:
            types[name].decodes_itself = True
        return types

    def resolve(self, name: str, user: GoType) -> GoType:
        alias, _, name = name.lstrip("*").rpartition(".")
        return self.types(user.imports[alias] if alias else user.package)[name]


class Reader:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.sections: dict[str, list[str]] = {}

    def add(self, struct: GoType) -> str:
        if struct.section not in self.sections:
            # A type may contain itself.
            self.sections[struct.section] = []
            self.sections[struct.section] = list(self.rows(struct))
        return struct.section

    def rows(self, struct: GoType) -> Iterator[str]:
        for line in filter(str.strip, struct.body.removesuffix("}").splitlines()):
            field = FIELD.fullmatch(line)
            if not field:
                raise SystemExit(f"cannot read this line of {struct.section}: {line}")
            go_name, go_type, tags = field.groups("")
            tag = re.search(r'json:"([^",]*)', tags)
            name = tag and tag[1] or go_name
            if not name:
                yield from self.rows(self.sources.resolve(go_type, struct))
            elif name == "status" and "metav1.ObjectMeta" in struct.body:
                # The API drops it from what is applied, so its many types are left out.
                yield "status any"
            elif name != "-" and not go_name[:1].islower():
                yield f"{name} {self.shape(go_type, struct)}"

    def shape(self, go_type: str, user: GoType) -> str:
        go_type = go_type.lstrip("*")
        if go_type in SCALARS:
            return SCALARS[go_type]
        if container := re.fullmatch(r"(map)?\[.*?\](.*)", go_type):
            return ("{}" if container[1] else "[]") + self.shape(container[2], user)
        named = self.sources.resolve(go_type, user)
        if named.name in DECODED or named.decodes_itself:
            return DECODED.get(named.name, "any")
        return self.shape(named.defined_as, named) if named.defined_as else self.add(named)


def add_release(table: Table, clones: Path, minor: int) -> None:
    sources = Sources(clones, minor)
    reader = Reader(sources)
    for package in sources.stable_apis() + OTHER_APIS:
        for struct in sources.types(package).values():
            if "metav1.TypeMeta" in struct.body and "metav1.ObjectMeta" in struct.body:
                reader.add(struct)
    for package, kind in CONFIG_FILES:
        if kind in sources.types(package):
            reader.add(sources.types(package)[kind])
    for section, rows in reader.sections.items():
        table.add(section, rows, (1, minor), is_patched=False)
