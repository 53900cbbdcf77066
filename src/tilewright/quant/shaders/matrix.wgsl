{#
Reads a weight by row and column, whether it is dense or quantised as `formats.py` says. `parts` comes from `bind`.

`matrix(name, parts, width)` defines `name_at4(row, k) -> vec4f`: elements k to k + 3, where k is a multiple of 4.

Scales are float16, and in real checkpoints often subnormal: `unpack2x16float` must keep those.
#}

{# Returns `caller(part, row within it)` for the part that holds `row`. #}
#macro in_its_part(parts)
#for part in parts[1:] | reverse
    if row >= {{ part.first_row }}u {
        return {{ caller(part, "row - %du" % part.first_row) | trim }};
    }
#endfor
    return {{ caller(parts[0], "row") | trim }};
#endmacro

{# A group's factors: its scale and min, or with no min, the scale of each half. One function loads, one decodes. #}
#macro factors(part)
#set format = part.format
fn {{ part.name }}_factor_words(row: u32, group: u32) -> vec2u {
    let start = row * {{ part.planes.row_words }}u;
    return vec2u(
        {{ part.name }}_load(start + ({{ part.planes.scales }}u + group / {{ format.block // 32 * (1 if format.has_min else 2) }}u)),
        {{ "%s_load(start + (%du + group / 2u))" % (part.name, part.planes.sub_scales) if format.has_sub_scales else "0u" }},
    );
}

fn {{ part.name }}_factors(words: vec2u, group: u32) -> vec2f {
#if format.has_min
    let scales = unpack2x16float(words.x);
#else
    let scales = unpack2x16float(words.x >> (group / {{ format.block // 32 }}u % 2u * 16u)).xx;
#endif
#if not format.has_sub_scales
    return scales;
#else
    let sub_scales = words.y >> (group % 2u * 16u);
#if format.has_min
    return scales * vec2f(vec2u(sub_scales, sub_scales >> 8u) & vec2u(0xffu));
#else
    return scales * vec2f(bitcast<vec2i>(vec2u(sub_scales << 24u, sub_scales << 16u)) >> vec2u(24u));
#endif
#endif
}
#endmacro

#macro matrix(name, parts, width)
#for part in parts
#set format = part.format
{{ factors(part) }}

fn {{ part.name }}_at4(row: u32, k: u32) -> vec4f {
    let start = row * {{ part.planes.row_words }}u;
    let group = k / 32u;
    let quad = k / 4u % 8u;
#if format.bits == 8
    let bytes = {{ part.name }}_load(start + k / 4u);
#else
    var bytes = ({{ part.name }}_load(start + 4u * group + quad % 4u) >> (quad & 4u)) & 0x0f0f0f0fu;
#endif
#if format.bits == 5
    bytes |= (({{ part.name }}_load(start + {{ part.planes.high }}u + group) >> quad) & 0x01010101u) << 4u;
#elif format.bits == 6
    bytes |= (({{ part.name }}_load(start + {{ part.planes.high }}u + k / 16u) >> (quad % 4u * 2u)) & 0x03030303u) << 4u;
#endif
    let codes = vec4f((vec4u(bytes) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(0xffu));
    let factors = {{ part.name }}_factors({{ part.name }}_factor_words(row, group), group);
#if format.has_min
    return codes * factors.x - factors.y;
#else
    return (codes - {{ format.zero_point }}.0) * select(factors.x, factors.y, quad >= 4u);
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
