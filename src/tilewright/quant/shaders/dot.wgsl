{#
The inner loop of a quantised GEMV: one group of 32 weights times its inputs. `group_dot(parts, in_bytes)` defines

  Inputs                                   made once, and shared by many rows
  <part>_dot(packed, group, inputs) -> f32 after <part>_fetch and fill_code_values()

It is bound by instructions. With `in_bytes`, a group's inputs are rounded to 16-bit integers with one scale, and each of
their two bytes meets integer codes in a dot product of four. Otherwise, two codes are masked where they lie and unpacked
as subnormal float16, which gives exactly code * 2^-24, times a power of 2 for their place in a byte. The scale applies
to the group's sum, and the min or zero point to the sum of its inputs.
#}
#from "quant/shaders/groups.wgsl" import code_pair, codes, packed_groups, table_pair, word
#from "quant/shaders/matrix.wgsl" import dense4, float_pair, float_unit

{# Each of these two defines `low` and `high`, the sums of code times input in the group's halves. #}
#macro byte_products(part)
#set element = part.format.element
#for quad in range(8)
#if element.lattice
    let codes{{ quad }} = {{ part.name }}_quad(packed.low[{{ quad * element.low_words // 8 }}], signs_and_extras, {{ quad }}u);
#else
    let codes{{ quad }} = ({{ codes(element, quad, 0, 0x01010101, 0).split() | join(" ") }}){{ " ^ 0x80808080u" if element.bits == 8 }};
#endif
#endfor
#set span = 4 if part.format.halves_differ else 8
#for half in ("low", "high")
#set quads = range(8)[span * loop.index0 : span * loop.index]
    let {{ half }} = inputs.unit * f32(256 * (0{% for quad in quads %} + dot4I8Packed(codes{{ quad }}, inputs.values[{{ quad // 2 }}][{{ quad % 2 * 2 + 1 }}]){% endfor %}){% for quad in quads %} + dot4I8Packed(codes{{ quad }}, inputs.values[{{ quad // 2 }}][{{ quad % 2 * 2 }}]){% endfor %});
#endfor
#endmacro

#macro float_products(part)
#set element = part.format.element
#for half in ("low", "high")
#set sum = namespace(unit=none)
    var {{ half }} = 0.0;
#for quad in range(4 * loop.index0, 4 * loop.index)
#set piece = (quad, 0, 8) if element.lattice else element.pieces(quad)[0]
#set unit = 1 if element.table else float_unit.get(element.kind, 2 ** (24 - piece[1]))
#if sum.unit not in (none, unit)
    {{ half }} *= {{ sum.unit / unit }};
#endif
#set sum.unit = unit
    {
#if element.lattice
        let bytes = {{ part.name }}_quad(packed.low[{{ quad * element.low_words // 8 }}], signs_and_extras, {{ quad }}u);
#endif
#for byte in range(2)
#if element.table
        let codes{{ byte }} = {{ table_pair(quad, byte) }};
#elif element.lattice
        let codes{{ byte }} = unpack2x16float((bytes >> {{ 8 * byte }}u) & 0x00ff00ffu);
#elif element.kind in float_unit
        let codes{{ byte }} = unpack2x16float({{ float_pair(element.kind, word(element, piece[0]), 8 * byte + piece[1]) }});
#else
        let codes{{ byte }} = unpack2x16float({{ code_pair(element, quad, byte).split() | join(" ") }});
#endif
        {{ half }} = fma(codes{{ byte }}.x, bitcast<f32>(inputs.values[{{ quad }}][{{ byte }}]), {{ half }});
        {{ half }} = fma(codes{{ byte }}.y, bitcast<f32>(inputs.values[{{ quad }}][{{ byte + 2 }}]), {{ half }});
#endfor
    }
#endfor
    {{ half }} *= {{ sum.unit }}.0;
#endfor
#endmacro

#macro group_dot(parts, in_bytes)
{{ packed_groups(parts) }}

struct Inputs {
    // With `in_bytes`, an element is `as_bytes` of two quads. Otherwise it is one quad.
    values: array<vec4u, {{ 4 if in_bytes else 8 }}>,
    // Of each half.
    sums: vec2f,
    // What 1 stands for in the bytes.
    unit: f32,
    // For a norm.
    squares: f32,
}

// Four values as signed bytes: x + 256 y. Adding 1.5 * 2^23 leaves an integer in a float's lowest bits.
fn as_bytes(values: vec4f, scale: f32) -> vec2u {
    let bits = bitcast<vec4u>(fma(values, vec4f(scale), vec4f(12582912.0 + 128.0)));
    let pairs = (bits.xy & vec2u(0xffffu)) | (bits.zw << vec2u(16u));
    let lower = (pairs.x & 0x00ff00ffu) | ((pairs.y << 8u) & 0xff00ff00u);
    return vec2u(lower ^ 0x80808080u, ((pairs.x >> 8u) & 0x00ff00ffu) | (pairs.y & 0xff00ff00u));
}

#for part in parts
#set format = part.format
#set element = format.element
#if element.is_dense
fn {{ part.name }}_dot(packed: Packed, group: u32, inputs: Inputs) -> f32 {
    let start = packed.low.x;
    var sum = vec4f();
#for quad in range(8)
    sum += {{ dense4(part, "%du" % (4 * quad)) | trim }} * bitcast<vec4f>(inputs.values[{{ quad }}]);
#endfor
    return sum.x + sum.y + sum.z + sum.w;
}
#else
fn {{ part.name }}_dot(packed: Packed, group: u32, inputs: Inputs) -> f32 {
#if element.lattice
    let signs_and_extras = {{ part.name }}_signs_and_extras(packed.factor_words, group);
#endif
#set is_shifted = element.kind in ("integer", "lattice")
{{ byte_products(part) if in_bytes else float_products(part) }}
    let factors = {{ part.name }}_factors(packed.factor_words, group){{ " - vec4f(0.0, 0.0, 128.0, 128.0)" if in_bytes and element.bits == 8 }};
#if format.halves_differ and format.has_min
    return dot(factors.xy, vec2f(low, high)) - dot(factors.zw, inputs.sums);
#elif format.halves_differ
    return dot(factors.xy, vec2f(low, high){{ " - factors.zw * inputs.sums" if is_shifted }});
#elif format.has_min
    return factors.x * (low + high) - factors.z * (inputs.sums.x + inputs.sums.y);
#else
    return factors.x * (low + high{{ " - factors.z * (inputs.sums.x + inputs.sums.y)" if is_shifted }});
#endif
}
#endif
#endfor
#endmacro
