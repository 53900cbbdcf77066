{#
Loads a quantised weight by groups of 32, and finds the codes in one. `packed_groups(parts)` defines

  <part>_fetch(row, group) -> Packed
  fill_code_values()

WGSL cannot permute bytes, so a table lies in workgroup memory. A thread that has filled it needs no barrier.
#}
#from "quant/shaders/matrix.wgsl" import factors

{# One of a group's words of codes, as `pieces` numbers them. #}
#macro word(element, index)
#set in_low = [element.low_words, 4] | min
packed.{{ "low[%d]" % index if index < in_low else "high[%d]" % (index - in_low) }}
{%- endmacro %}

{# Codes of a quad, from `byte` on, in the bytes that `ones` marks, and `place` bits up in those. #}
#macro codes(element, quad, byte, ones, place)
#set pieces = element.pieces(quad)
#for index, bit, count in pieces
#set own_place = place + (0 if loop.first else pieces[0][2])
#set shift = 8 * byte + bit - own_place
{{ "| " if not loop.first }}(({{ word(element, index) }} {{ ">>" if shift > 0 else "<<" }} {{ shift | abs }}u) & {{ ones * (2 ** count - 1) * 2 ** own_place }}u)
#endfor
#endmacro

{# Codes `byte` and `byte` + 2 of a quad, one in each half of a word, as far up as their lowest bits lie. #}
#macro code_pair(element, quad, byte)
{{ codes(element, quad, byte, 0x00010001, element.pieces(quad)[0][1]) }}
#endmacro

{# What a table gives for those two codes. #}
#macro table_pair(quad, byte)
bitcast<vec2f>(vec2u({% for nibble in (byte, byte + 2) %}atomicLoad(&code_values[(packed.low[{{ quad % 4 }}] >> {{ quad // 4 * 16 + 4 * nibble }}u) & 0xfu]), {% endfor %}))
{%- endmacro %}

#macro packed_groups(parts)
#set table = parts | map(attribute="format.element.table") | select | first | default(())
struct Packed {
    low: vec4u,
    high: vec4u,
    factor_words: vec4u,
}

#if table
var<workgroup> code_values: array<atomic<u32>, 16>;
#endif

fn fill_code_values() {
#for value in table
    atomicStore(&code_values[{{ loop.index0 }}], bitcast<u32>({{ value }}.0f));
#endfor
}

#for part in parts
#set format = part.format
#set element = format.element
#if element.is_dense
// Dense values would take too many registers to load ahead.
fn {{ part.name }}_fetch(row: u32, group: u32) -> Packed {
    return Packed(vec4u(row * {{ part.planes.row_words }}u + group * {{ format.bits }}u), vec4u(), vec4u());
}
#else
{{ factors(part) }}

fn {{ part.name }}_fetch(row: u32, group: u32) -> Packed {
    let start = row * {{ part.planes.row_words }}u;
    var packed = Packed();
#for field in ("low", "high")[:element.low_words // 4]
#if part.is_aligned
    packed.{{ field }} = {{ part.name }}_wide_unit(params.{{ part.name }}_wide_base / 4u + row * {{ part.planes.row_words // 4 }}u + {{ loop.length }}u * group + {{ loop.index0 }}u);
#else
    packed.{{ field }} = {{ part.name }}_wide_load4(start + {{ 4 * loop.length }}u * group + {{ 4 * loop.index0 }}u, 4u);
#endif
#endfor
#for index in range(element.low_words % 4)
    packed.low[{{ index }}] = {{ part.name }}_load(start + ({{ index }}u + {{ loop.length }}u * group));
#endfor
#for index in range(0 if element.lattice else element.high_words)
    packed.high[{{ index }}] = {{ part.name }}_load(start + ({{ part.planes.high + index }}u + {{ loop.length }}u * group));
#endfor
    packed.factor_words = {{ part.name }}_factor_words(row, group);
    return packed;
}
#endif
#endfor
#endmacro
