{#
Decodes a group of 32 quantised weights to float16. `group_halves(name, parts)` defines

  name_fetch(row, group) -> Packed
  name_halves(packed, row, group, scale) -> Halves      after `fill_code_values()`

`values` are the weights times `scale`, with the middle two of each four swapped. `bound` is the most that the group's
factors let a weight be, before `scale`; the values mean nothing unless their product fits float16.

The arithmetic is on pairs. A code that is masked into the fraction of 1024 is exact, and needs no conversion.
#}
#from "quant/shaders/groups.wgsl" import code_pair, packed_groups, table_pair, word
#from "quant/shaders/matrix.wgsl" import dense4, float_pair, float_unit, in_its_part

#macro group_halves(name, parts)
{{ packed_groups(parts) }}

struct Halves {
    values: array<vec4u, 4>,
    bound: f32,
}

#for part in parts
#set format = part.format
#set element = format.element
fn {{ part.name }}_halves(packed: Packed, group: u32, scale: f32) -> Halves {
    var halves = Halves();
#if element.is_dense
    let start = packed.low.x;
#for quad in range(8)
    {
        let values = {{ dense4(part, "%du" % (4 * quad)) | trim }};
        let sizes = max(abs(values.xy), abs(values.zw));
        halves.bound = max(halves.bound, max(sizes.x, sizes.y));
        halves.values[{{ quad // 2 }}][{{ quad % 2 * 2 }}] = pack2x16float(values.xz * scale);
        halves.values[{{ quad // 2 }}][{{ quad % 2 * 2 + 1 }}] = pack2x16float(values.yw * scale);
    }
#endfor
#else
#set largest_code = {"e2m1": 6, "e4m3": 448, "table": 127, "lattice": format.zero_point}.get(element.kind, 2 ** format.bits)
    let factors = {{ part.name }}_factors(packed.factor_words, group);
    let bounds = abs(factors.xy) * {{ largest_code }}.0{{ " + abs(factors.zw)" if format.has_min }};
    halves.bound = max(bounds.x, bounds.y);
    let scales = as_halves(pack2x16float(factors.xy * scale));
    let mins = {{ "as_halves(pack2x16float(factors.zw * scale))" if format.has_min else "vec2h()" }};
    let zero_points = {{ "vec2h()" if format.has_min else "vec2h(factors.zw)" }};
#if element.lattice
    let signs_and_extras = {{ part.name }}_signs_and_extras(packed.factor_words, group);
#endif
#for quad in range(8)
#set piece = (quad, 0, 8) if element.lattice else element.pieces(quad)[0]
#set half = "xy"[quad // 4] * 2
    {
#if element.lattice
        let bytes = {{ part.name }}_quad(packed.low[{{ quad * element.low_words // 8 }}], signs_and_extras, {{ quad }}u);
#endif
#for byte in range(2)
#if element.table
        let codes{{ byte }} = vec2h({{ table_pair(quad, byte) }});
#elif element.kind in float_unit
        let codes{{ byte }} = as_halves({{ float_pair(element.kind, word(element, piece[0]), 8 * byte + piece[1]) }}) * {{ float_unit[element.kind] }}.0h;
#else
#set bits = "(bytes >> %du) & 0x00ff00ffu" % (8 * byte) if element.lattice else code_pair(element, quad, byte).split() | join(" ")
#set unit = 0.5 ** piece[1]
        let codes{{ byte }} = fma(as_halves(({{ bits }}) | 0x64006400u), vec2h({{ unit }}), -(zero_points.{{ half }} + {{ 1024 * unit }}));
#endif
        halves.values[{{ quad // 2 }}][{{ quad % 2 * 2 + byte }}] = as_word(fma(codes{{ byte }}, scales.{{ half }}, -mins.{{ half }}));
#endfor
    }
#endfor
#endif
    return halves;
}
#endfor

fn {{ name }}_fetch(row: u32, group: u32) -> Packed {
#call(part, own_row) in_its_part(parts)
    {{ part.name }}_fetch({{ own_row }}, group)
#endcall
}

fn {{ name }}_halves(packed: Packed, row: u32, group: u32, scale: f32) -> Halves {
#call(part, own_row) in_its_part(parts)
    {{ part.name }}_halves(packed, group, scale)
#endcall
}
#endmacro
