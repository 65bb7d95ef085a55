"""Each PTX instruction as C. One that is not here raises."""

import re

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
SPECIAL = {"%tid.x": "thread", "%ctaid.x": "program", "%ntid.x": "size", "%laneid": "(thread % 32)", "global_smem": "0"}
ROUNDINGS = {"rzi": "truncf", "rmi": "floorf", "rpi": "ceilf", "rni": "rintf"}
LIMITS = {"s32": "-0x1p31, 0x1p31 - 1", "u32": "0, 0x1p32 - 1", "s64": "-0x1p63, 0x1p63 - 1024"}
# By their operands, which are numbered from the destination.
FLOATS = {
    "fma": "fmaf({1}, {2}, {3})",
    "abs": "fabsf({1})",
    "neg": "-{1}",
    "min": "lesser({1}, {2})",
    "max": "greater({1}, {2})",
    "min.NaN": "isunordered({1}, {2}) ? NAN : lesser({1}, {2})",
    "max.NaN": "isunordered({1}, {2}) ? NAN : greater({1}, {2})",
    "rcp": "1 / {1}",
    "rcp.approx": "reciprocal({1})",
    "div.full": "quotient({1}, {2})",
    "sqrt": "sqrtf({1})",
    "sqrt.approx": "approximate(sqrtf({1}), {1})",
} | {name: f"{{1}} {OPERATORS[name]} {{2}}" for name in ("add", "sub", "mul", "div")}
INTEGERS = {
    "mul.lo": "(u64){1} * {2}",
    "mad.lo": "(u64){1} * {2} + {3}",
    "mul.hi": "(__int128){1} * {2} >> {n}",
    "div": "{2} ? (__int128){1} / {2} : -1",
    "rem": "{2} ? (__int128){1} % {2} : -1",
    "min": "{1} < {2} ? {1} : {2}",
    "max": "{1} > {2} ? {1} : {2}",
    "neg": "-(u64){1}",
    "abs": "{1} < 0 ? -(u64){1} : {1}",
    "not": "~{1}",
    "shl": "(u32){2} < {n} ? (u64){1} << (u32){2} : 0",
    "shr": "(u32){2} < {n} ? {1} >> (u32){2} : -({1} < 0)",
    "bfe": "(typeof({1}))((u64){1} << {n} - {2} - {3}) >> {n} - {3}",
    "shf.l.wrap": "((u64){2} << 32 | {1}) << {3} % 32 >> 32",
    "shf.r.wrap": "((u64){2} << 32 | {1}) >> {3} % 32",
    "prmt": "permuted({1}, {2}, {3})",
    "lop3": "looked_up({1}, {2}, {3}, {4})",
    "popc": "__builtin_popcountll({1})",
} | {name: f"(u64){{1}} {OPERATORS[name]} {{2}}" for name in ("add", "sub", "and", "or", "xor")}
ATOMICS = {"add": "*at + {}", "or": "*at | {}", "min": "*at < {0} ? *at : {0}", "max": "*at > {0} ? *at : {0}"}
SHUFFLE_SOURCES = {"idx": "{}", "bfly": "thread ^ {}", "up": "thread % 32 < {0} ? thread : thread - {0}"}


def width_of(kind):
    return 1 if kind == "pred" else int(kind[1:])


def c_type(kind):
    return "float" if kind == "f32" else kind.replace("b", "u")


def members(operand):
    return operand.strip("{} ").split(",")


class Instruction:
    """`registers` numbers them as they appear. The instruction's line in the PTX also names the place to resume at."""

    def __init__(self, text, registers, line):
        negated, guard, opcode, operands = re.fullmatch(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", text).groups()
        self.name, *self.modifiers = re.sub(r"::\w+", "", opcode).split(".")
        self.operands = [operand.strip() for operand in re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*", operands)]
        self.text, self.registers, self.line, self.waits = text, registers, line, False
        self.kind = self.modifiers[-1] if self.modifiers else ""
        self.c = getattr(self, f"as_{self.name}", self.as_arithmetic)()
        if guard:
            self.c = f"if ({negated}{self.value(guard, 'pred')}) {{ {self.c} }}"

    @property
    def is_counted(self):
        """Moves and loads of parameters are mostly free in machine code."""
        return self.name != "mov" and "param" not in self.modifiers

    def word(self, operand):
        operand = operand.strip("{} ")
        if operand in SPECIAL:
            return SPECIAL[operand]
        if operand.startswith("0f"):
            return f"0x{operand[2:]}u"
        if operand[0] in "-0123456789":
            return f"{int(operand.rstrip('U'), 0) % 2**64}ull"
        return f"r[{self.registers.setdefault(operand, len(self.registers))}]"

    def value(self, operand, kind=None):
        kind, word = kind or self.kind, self.word(operand)
        if kind == "f32":
            return f"flushed(real({word}))" if "ftz" in self.modifiers else f"real({word})"
        return f"({word} & 1)" if kind == "pred" else f"(({c_type(kind)}){word})"

    def put(self, result, kind=None, operand=None):
        kind = kind or self.kind
        if kind == "f32":
            result = f"bits(flushed({result}))" if "ftz" in self.modifiers else f"bits({result})"
        else:
            result = f"({result}) & 1" if kind == "pred" else f"(u{width_of(kind)})({result})"
        return f"{self.word(operand or self.operands[0])} = {result};"

    def address(self, operand):
        return " + ".join(map(self.word, operand.strip("[] ").split("+")))

    def pointer(self, operand, kind, count=1):
        address = self.address(operand)
        checked = f"global({address}, {count * width_of(kind) // 8}, {self.line})"
        return (
            f"{c_type(kind)}* at = {checked if 'global' in self.modifiers else f'(void*)(shared + (u16)({address}))'};"
        )

    def wait(self, kind, offered="0", source="0"):
        self.waits = True
        offer = f"self->waits_for = {kind}, self->offered = {offered}, self->source = {source};"
        return f"{offer} self->resume = {self.line}; return; resume_{self.line}:;"

    def as_arithmetic(self):
        key = ".".join(part for part in (self.name, *self.modifiers[:-1]) if part not in ("rn", "ftz"))
        values, n = list(map(self.value, self.operands)), width_of(self.kind)
        if key in ("mul.wide", "mad.wide"):
            addend = self.word(self.operands[3]) if self.name == "mad" else 0
            return self.put(f"(u64){values[1]} * {values[2]} + {addend}", f"u{2 * n}")
        table = FLOATS if self.kind == "f32" else INTEGERS
        # Without a rounding mode ptxas may fuse a product with a sum, which this would not show.
        fusable = self.kind == "f32" and key in ("add", "sub", "mul") and "rn" not in self.modifiers
        if key not in table or fusable:
            raise NotImplementedError(self.text)
        return self.put(table[key].format(*values, n=n))

    def as_ld(self):
        kind = self.kind.replace("f", "b")
        if "param" in self.modifiers:
            return self.put(f"*({c_type(kind)}*)parameters[{self.operands[1].strip('[]').rpartition('_')[2]}]", "u64")
        targets = members(self.operands[0])
        loads = (self.put(f"at[{i}]", "u64", target) for i, target in enumerate(targets))
        return f"{{ {self.pointer(self.operands[1], kind, len(targets))} {' '.join(loads)} }}"

    def as_ldmatrix(self):
        """Eight lanes name the rows of each matrix, and four lanes share a row."""
        if "trans" in self.modifiers or "m8n8" not in self.modifiers:
            raise NotImplementedError(self.text)
        loads = (
            self.put(f"((u32*)(shared + (u16)offers[{8 * i} + thread % 32 / 4]))[thread % 4]", "u32", target)
            for i, target in enumerate(members(self.operands[0]))
        )
        return self.wait("SYNC", self.address(self.operands[1])) + " ".join(loads)

    def as_st(self):
        sources = members(self.operands[1])
        stores = (f"at[{i}] = {self.word(source)};" for i, source in enumerate(sources))
        return f"{{ {self.pointer(self.operands[0], self.kind.replace('f', 'b'), len(sources))} {' '.join(stores)} }}"

    def as_atom(self):
        (change,) = (ATOMICS[name] for name in self.modifiers if name in ATOMICS)
        update = f"typeof(*at) old = *at; *at = {change.format(self.value(self.operands[2]))};"
        return f"{{ {self.pointer(self.operands[1], self.kind)} {update} {self.put('old')} }}"

    def as_mov(self):
        targets, sources = map(members, self.operands)
        if self.kind == "pred" or len(targets) == len(sources):
            return self.put(self.word(sources[0]), self.kind.replace("f", "b"))
        n = width_of(self.kind) // max(len(targets), len(sources))
        if len(sources) > 1:
            return self.put(" | ".join(f"(u64)(u{n}){self.word(part)} << {n * i}" for i, part in enumerate(sources)))
        return " ".join(self.put(f"{self.word(sources[0])} >> {n * i}", f"u{n}", to) for i, to in enumerate(targets))

    def as_selp(self):
        _, chosen, other, condition = map(self.word, self.operands)
        return self.put(f"{condition} & 1 ? {chosen} : {other}", self.kind.replace("f", "b"))

    def as_setp(self):
        (how,), (_, a, b) = set(self.modifiers[:-1]) - {"ftz"}, map(self.value, self.operands)
        if self.kind != "f32":
            return self.put(f"{a} {COMPARISONS[how]} {b}", "pred")
        either = f"isunordered({a}, {b})"
        if how in ("nan", "num"):
            return self.put(either if how == "nan" else f"!{either}", "pred")
        return self.put(f"{either} ? {int(how.endswith('u'))} : {a} {COMPARISONS[how[:2]]} {b}", "pred")

    def as_cvt(self):
        target, value = self.modifiers[-2], self.value(self.operands[1])
        if self.kind == "f32":
            value = f"{ROUNDINGS[self.modifiers[0]]}({value})"
            value = value if target == "f32" else f"saturated({value}, {LIMITS[target]})"
        return self.put(value, target)

    def as_bra(self):
        return f"goto {self.operands[0].replace('$', '')};"

    def as_ret(self):
        return "self->waits_for = DONE, self->resume = -1; return;"

    def as_bar(self):
        return self.wait("SYNC" if "warp" in self.modifiers else "BARRIER")

    def as_shfl(self):
        how, (_, offered, lane, clamp, _) = self.modifiers[1], self.operands
        if clamp != ("0" if how == "up" else "31"):
            raise NotImplementedError(self.text)
        source = SHUFFLE_SOURCES[how].format(self.value(lane))
        return self.wait("SHUFFLE", self.word(offered), source) + self.put("self->received")

    def as_redux(self):
        how, (_, offered, lanes) = self.modifiers[1], map(self.word, self.operands)
        whole = f'if ((u32){lanes} != ~0u) FAIL("a reduction over part of a warp");'
        kind = f"{how}_{self.kind}" if how in ("min", "max") else how
        return whole + self.wait(kind.upper(), offered) + self.put("self->received")
