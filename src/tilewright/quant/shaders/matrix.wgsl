{#
Reads a weight by row and column, whether it is dense or quantised as `formats.py` says. `parts` comes from `bind`.

`matrix(name, parts, width)` defines `name_at4(row, k) -> vec4f`: elements k to k + 3, where k is a multiple of 4.

Scales are float16, and in real checkpoints often subnormal: `unpack2x16float` must keep those. It also decodes narrower
floats, whose bits go where float16 has its own.
#}

{# Returns `caller(part, row within it)` for the part that holds `row`. In a stack, each has rows of every expert. #}
#macro in_its_part(parts)
#set period = parts[-1].first_row + parts[-1].rows
#for part in parts | reverse
#set is_woven = part.experts > 1 and parts | length > 1
#set n = "row %% %du" % period if is_woven else "row"
#set own_row = "(%s%s - %du)" % ("row / %du * %du + " % (period, part.rows) if is_woven else "", n, part.first_row)
#if loop.last
    return {{ caller(part, own_row) | trim }};
#else
    if {{ n }} >= {{ part.first_row }}u {
        return {{ caller(part, own_row) | trim }};
    }
#endif
#endfor
#endmacro

{# The word of a row's plane that holds the group's entry, and then that entry at the bottom of it. #}
#macro entry_word(part, plane, bits, shift)
{{ part.name }}_load(start + ({{ plane }}u + (group >> {{ shift }}u) / {{ 32 // bits }}u))
{%- endmacro %}
#macro entry(word, bits, shift)
({{ word }} >> ((group >> {{ shift }}u) % {{ 32 // bits }}u * {{ bits }}u))
{%- endmacro %}

{# One of an entry's numbers. #}
#macro number(entry, index, entries)
#set bits = "(%s >> %du)" % (entry, index * entries.dtype_bits)
{{ {
    "float16": "unpack2x16float(%s).%s" % (entry, "xy"[index % 2]),
    "bfloat16": "bitcast<f32>(%s << 16u)" % bits,
    "float32": "bitcast<f32>(%s)" % bits,
    "e8m0": "bitcast<f32>(max((%s & 0xffu) << 23u, 0x400000u))" % bits,
    "e4m3": "(unpack2x16float(((%s << 7u) & 0x3f80u) | ((%s << 8u) & 0x8000u)).x * 256.0)" % (bits, bits),
    "int8": "f32(bitcast<i32>(%s << 24u) >> 24u)" % bits,
    "uint8": "f32(%s & 0xffu)" % bits,
    "uint4": "f32(%s & 0xfu)" % bits,
    "odd4": "f32(2u * (%s & 0xfu) + 1u)" % bits,
}[entries.dtype] }}
{%- endmacro %}

{# Two narrow floats, at `bit` of each half of a word, as float16. They are `float_unit` times too small. #}
#macro float_pair(kind, word, bit)
#set size = 4 if kind == "e2m1" else 8
#set up = 16 - size - bit
#set down = 3 if kind == "e2m1" else 1
(({{ word }} << {{ up }}u) & 0x80008000u) | (({{ word }} {{ "<<" if up > down else ">>" }} {{ (up - down) | abs }}u) & {{ "0x0e000e00u" if kind == "e2m1" else "0x3f803f80u" }})
{%- endmacro %}
#set float_unit = {"e2m1": 2 ** 14, "e4m3": 2 ** 8}

#macro table_word(element, index)
0x{{ element.table_bytes[4 * index : 4 * index + 4][::-1].hex() }}u
{%- endmacro %}

{# Four dense values, from the start of their row. #}
#macro dense4(part, k)
#set kind = part.format.element.kind
#if kind == "float32"
bitcast<vec4f>(vec4u({% for lane in range(4) %}{{ part.name }}_load(start + {{ k }} + {{ lane }}u), {% endfor %}))
#else
vec4f({% for word in range(2) %}unpack_{{ kind }}({{ part.name }}_load(start + {{ k }} / 2u + {{ word }}u)), {% endfor %})
#endif
#endmacro

{#
A group's factors. One function loads their words, and one decodes those to a scale for each half, then a min for each
half, or the zero point twice. A lattice also gets <part>_signs_and_extras, and <part>_quad for the bytes of a quad.
#}
#macro factors(part)
#set format = part.format
#set lattice = format.element.lattice
#set scale = format.entries(format.scale)
#set sub = format.entries(format.sub_scale or format.zero_points)
fn {{ part.name }}_factor_words(row: u32, group: u32) -> vec4u {
    let start = row * {{ part.planes.row_words }}u;
    return vec4u(
        {{ entry_word(part, part.planes.scales, scale.bits, scale.shift) }},
        {{ entry_word(part, part.planes.sub_scales, sub.bits, sub.shift) if sub.bits else "0u" }},
        {{ entry_word(part, part.planes.high, 32, 0) if lattice and lattice.sign_bits else "0u" }},
        {{ entry_word(part, part.planes.extras, lattice.extra_bits, 0) if lattice and lattice.extra_bits else "0u" }},
    );
}

#if lattice
#set points = 32 // lattice.size
fn {{ part.name }}_signs_and_extras(words: vec4u, group: u32) -> vec2u {
#if lattice.sign_bits == 7
    let signs = words.z & 0x0fffffffu;
    var parity = signs ^ (signs << 16u);
    parity ^= parity << 8u;
    return vec2u(signs | ((parity ^ (parity << 4u)) & 0xf0000000u), words.z >> 28u);
#else
    return vec2u(words.z, {{ entry("words.w", lattice.extra_bits, 0) }});
#endif
}

// `indices` is the word that holds the quad's point.
fn {{ part.name }}_quad(indices: u32, signs_and_extras: vec2u, quad: u32) -> u32 {
    let point = quad / {{ lattice.size // 4 }}u;
    let extras = signs_and_extras.y;
    let top = (extras >> (point * {{ lattice.top_bits }}u)) & {{ 2 ** lattice.top_bits - 1 }}u;
    let index = ((indices >> (point % 4u * 8u)) & 0xffu) | ((top{{ " | ((extras >> 12u) & 8u)" if lattice.shares_top }}) << 8u);
    let negated = (signs_and_extras.x >> (quad / 2u + 4u * (quad % 2u))) & 0x01010101u;
    // This takes zero point + n to zero point - n.
    return ({{ part.name }}_codebook_load({{ "index" if lattice.size == 4 else "2u * index + quad % 2u" }}) ^ (negated * {{ 2 * format.zero_point - 1 }}u)) + negated;
}
#endif

fn {{ part.name }}_factors(words: vec4u, group: u32) -> vec4f {
    let entry = {{ entry("words.x", scale.bits, scale.shift) }};
    var scales = vec2f({{ number("entry", 0, scale) }});
    var shifts = vec2f({{ number("entry", 1, scale) if format.has_min else "%d.0" % format.zero_point }});
#if sub.bits
#set second = (1 + format.has_min) * format.halves_differ
    let sub = {{ entry("words.y", sub.bits, sub.shift) }};
#if format.zero_points
    shifts = vec2f({{ number("sub", 0, sub) }});
#else
    scales *= vec2f({{ number("sub", 0, sub) }}, {{ number("sub", second, sub) }});
#endif
#if format.has_min
    shifts *= vec2f({{ number("sub", 1, sub) }}, {{ number("sub", second + 1, sub) }});
#endif
#endif
#if lattice and lattice.holds_sub_scale
    let rest = {{ part.name }}_signs_and_extras(words, group).y >> {{ points * lattice.top_bits }}u;
    scales *= f32(2u * (rest & {{ 7 if lattice.shares_top else 15 }}u) + 1u);
#endif
    return vec4f(scales{{ " * %r" % (1.0 * lattice.unit) if lattice }}, shifts);
}
#endmacro

#macro matrix(name, parts, width)
#for part in parts
#set format = part.format
#set element = format.element
{{ factors(part) if not element.is_dense }}

fn {{ part.name }}_at4(row: u32, k: u32) -> vec4f {
    let start = row * {{ part.planes.row_words }}u;
#if element.is_dense
    return {{ dense4(part, "k") | trim }};
#else
    let group = k / 32u;
    let quad = k / 4u % 8u;
    let low = start + {{ element.low_words }}u * group;
    let high = start + {{ part.planes.high }}u + {{ element.high_words }}u * group;
    let words = {{ part.name }}_factor_words(row, group);
#if element.lattice
    let indices = {{ part.name }}_load(low{{ " + quad / 4u" if element.low_words == 2 }});
    let bytes = {{ part.name }}_quad(indices, {{ part.name }}_signs_and_extras(words, group), quad);
#elif element.table
    let nibbles = vec4u({{ part.name }}_load(low + quad % 4u) >> (quad / 4u * 16u)) >> vec4u(0u, 4u, 8u, 12u);
    let is_odd = (nibbles & vec4u(4u)) != vec4u();
    let lower = select(vec4u({{ table_word(element, 0) }}), vec4u({{ table_word(element, 1) }}), is_odd);
    let upper = select(vec4u({{ table_word(element, 2) }}), vec4u({{ table_word(element, 3) }}), is_odd);
    let found = select(lower, upper, (nibbles & vec4u(8u)) != vec4u()) >> (nibbles % 4u * 8u);
#elif format.bits == 8
    let bytes = {{ part.name }}_load(low + quad);
#elif format.bits == 2
    let bytes = ({{ part.name }}_load(low + quad / 4u) >> (quad % 4u * 2u)) & 0x03030303u;
#elif format.bits == 3
    let own = {{ part.name }}_load(low + quad / 4u);
    let both = {{ part.name }}_load(high);
    let last = ((own >> 6u) & 0x03030303u) | ((both >> (4u + quad / 4u)) & 0x04040404u);
    let bytes = vec4u(own, own >> 3u, both >> (quad / 4u * 3u), last)[quad % 4u] & 0x07070707u;
#else
    var bytes = ({{ part.name }}_load(low + quad % 4u) >> (quad & 4u)) & 0x0f0f0f0fu;
#endif
#if format.bits == 5
    bytes |= (({{ part.name }}_load(high) >> quad) & 0x01010101u) << 4u;
#elif format.bits == 6
    bytes |= (({{ part.name }}_load(high + quad / 4u) >> (quad % 4u * 2u)) & 0x03030303u) << 4u;
#endif
#if element.kind in float_unit
    let even = unpack2x16float({{ float_pair(element.kind, "bytes", 0) }});
    let odd = unpack2x16float({{ float_pair(element.kind, "bytes", 8) }});
    let codes = vec4f(even.x, odd.x, even.y, odd.y) * {{ float_unit[element.kind] }}.0;
#else
    let codes = vec4f({{ "found" if element.table else "(vec4u(bytes) >> vec4u(0u, 8u, 16u, 24u))" }} & vec4u(0xffu));
#endif
    let both_halves = {{ part.name }}_factors(words, group);
    let factors = select(both_halves.xz, both_halves.yw, quad >= 4u);
    return {{ "codes * factors.x - factors.y" if format.has_min else "(codes - factors.y) * factors.x" }};
#endif
}
#endfor

fn {{ name }}_at4(row: u32, k: u32) -> vec4f {
#if parts
#call(part, own_row) in_its_part(parts)
    {{ part.name }}_at4({{ own_row }}, k)
#endcall
#else
    return {{ name }}_load4(row * {{ width }}u + k, {{ width }}u - k);
#endif
}
#endmacro
