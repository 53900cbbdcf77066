{#
The inner loop of a quantised GEMV: one group of 32 weights times its inputs. `group_dot(name, parts)` defines

  as_inputs(four Floats8) -> Inputs        made once, and shared by many rows
  name_dot(row, group, inputs) -> f32
  <part>_packed_dot(packed, group, inputs) the same after <part>_fetch, so that many loads can be in flight

It is bound by instructions, and converting an integer is slow. So two codes are masked where they lie and unpacked
as subnormal float16, which gives exactly code * 2^-24, times a power of 2 for their place in a byte. The scale applies
to the group's sum, and the min or zero point to the sum of its inputs.
#}
#from "quant/shaders/groups.wgsl" import code_pair, packed_groups, table_pair, word
#from "quant/shaders/matrix.wgsl" import dense4, float_pair, float_unit, in_its_part

#macro group_dot(name, parts)
{{ packed_groups(parts) }}

struct Inputs {
    low: mat4x4f,
    high: mat4x4f,
    sums: vec2f,
}

fn as_inputs(a: Floats8, b: Floats8, c: Floats8, d: Floats8) -> Inputs {
    fill_code_values();
    let low = a[0] + a[1] + b[0] + b[1];
    let high = c[0] + c[1] + d[0] + d[1];
    let sums = vec2f(low.x + low.y + low.z + low.w, high.x + high.y + high.z + high.w);
    return Inputs(mat4x4f(a[0], a[1], b[0], b[1]), mat4x4f(c[0], c[1], d[0], d[1]), sums);
}

#for part in parts
#set format = part.format
#set element = format.element
#if element.is_dense
fn {{ part.name }}_packed_dot(packed: Packed, group: u32, inputs: Inputs) -> f32 {
    let start = packed.low.x;
    var sum = vec4f();
#for quad in range(8)
    sum += {{ dense4(part, "%du" % (4 * quad)) | trim }} * inputs.{{ "low" if quad < 4 else "high" }}[{{ quad % 4 }}];
#endfor
    return sum.x + sum.y + sum.z + sum.w;
}
#else
fn {{ part.name }}_packed_dot(packed: Packed, group: u32, inputs: Inputs) -> f32 {
#if element.lattice
    let signs_and_extras = {{ part.name }}_signs_and_extras(packed.factor_words, group);
#endif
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
        {{ half }} = fma(codes{{ byte }}.x, inputs.{{ half }}[{{ quad % 4 }}][{{ byte }}], {{ half }});
        {{ half }} = fma(codes{{ byte }}.y, inputs.{{ half }}[{{ quad % 4 }}][{{ byte + 2 }}], {{ half }});
#endfor
    }
#endfor
    {{ half }} *= {{ sum.unit }}.0;
#endfor
    let factors = {{ part.name }}_factors(packed.factor_words, group);
#set is_shifted = element.kind in ("integer", "lattice")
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

fn {{ name }}_dot(row: u32, group: u32, inputs: Inputs) -> f32 {
#call(part, own_row) in_its_part(parts)
    {{ part.name }}_packed_dot({{ part.name }}_fetch({{ own_row }}, group), group, inputs)
#endcall
}
#endmacro
