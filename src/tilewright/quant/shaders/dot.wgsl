{#
The inner loop of a quantised GEMV: one group of 32 weights times its inputs. `group_dot(name, parts)` defines

  as_inputs(four Floats8) -> Inputs        made once, and shared by many rows
  name_dot(row, group, inputs) -> f32
  <part>_fetch(row, group) -> Packed       the same in two steps, so that many loads can be in flight
  <part>_packed_dot(packed, group, inputs)

It is bound by instructions, and converting an integer is slow. So two codes are masked where they lie and unpacked
as subnormal float16, which gives exactly code * 2^-24, or 16 times that for an upper nibble. The scale applies to the
group's sum, and the min or zero point to the sum of its inputs.
#}
#from "quant/shaders/matrix.wgsl" import factors, in_its_part

{# Codes `byte` and `byte` + 2 of a quad, one in each half of a word. #}
#macro code_pair(bits, quad, byte)
#if bits == 8
(packed.{{ "low" if quad < 4 else "high" }}[{{ quad % 4 }}] >> {{ 8 * byte }}u) & 0x00ff00ffu
#else
#set lift = quad // 4 * 4
((packed.low[{{ quad % 4 }}] >> {{ 8 * byte }}u) & {{ 0x000f000f * 2 ** lift }}u)
#if bits > 4
#set shift = 8 * byte + (quad if bits == 5 else quad % 4 * 2) - 4 - lift
| ((packed.high[{{ 0 if bits == 5 else quad // 4 }}] {{ ">>" if shift > 0 else "<<" }} {{ shift | abs }}u) & {{ 0x00100010 * (2 ** (bits - 4) - 1) * 2 ** lift }}u)
#endif
#endif
#endmacro

#macro group_dot(name, parts)
struct Inputs {
    low: mat4x4f,
    high: mat4x4f,
    sums: vec2f,
}

struct Packed {
    low: vec4u,
    high: vec4u,
    factor_words: vec2u,
}

fn as_inputs(a: Floats8, b: Floats8, c: Floats8, d: Floats8) -> Inputs {
    let low = a[0] + a[1] + b[0] + b[1];
    let high = c[0] + c[1] + d[0] + d[1];
    let sums = vec2f(low.x + low.y + low.z + low.w, high.x + high.y + high.z + high.w);
    return Inputs(mat4x4f(a[0], a[1], b[0], b[1]), mat4x4f(c[0], c[1], d[0], d[1]), sums);
}

#for part in parts
#set format = part.format
{{ factors(part) }}

fn {{ part.name }}_fetch(row: u32, group: u32) -> Packed {
    let start = row * {{ part.planes.row_words }}u;
    var packed = Packed();
#for field in ("low", "high")[:2 if format.bits == 8 else 1]
#if part.is_aligned
    packed.{{ field }} = {{ part.name }}_wide_unit(params.{{ part.name }}_wide_base / 4u + row * {{ part.planes.row_words // 4 }}u + {{ loop.length }}u * group + {{ loop.index0 }}u);
#else
    packed.{{ field }} = {{ part.name }}_wide_load4(start + {{ 4 * loop.length }}u * group + {{ 4 * loop.index0 }}u, 4u);
#endif
#endfor
#for word in range(format.bits % 4)
    packed.high[{{ word }}] = {{ part.name }}_load(start + ({{ part.planes.high + word }}u + {{ loop.length }}u * group));
#endfor
    packed.factor_words = {{ part.name }}_factor_words(row, group);
    return packed;
}

fn {{ part.name }}_packed_dot(packed: Packed, group: u32, inputs: Inputs) -> f32 {
    var low = 0.0;
    var high = 0.0;
#for quad in range(8)
#set half = "low" if quad < 4 else "high"
#for byte in range(2)
    {
        let codes = unpack2x16float({{ code_pair(format.bits, quad, byte).split() | join(" ") }});
        {{ half }} = fma(codes.x, inputs.{{ half }}[{{ quad % 4 }}][{{ byte }}], {{ half }});
        {{ half }} = fma(codes.y, inputs.{{ half }}[{{ quad % 4 }}][{{ byte + 2 }}], {{ half }});
    }
#endfor
#endfor
    let halves = vec2f(low, high) * vec2f(0x1p24f, {{ "0x1p24f" if format.bits == 8 else "0x1p20f" }});
    let factors = {{ part.name }}_factors(packed.factor_words, group);
#if format.has_min
    return factors.x * (halves.x + halves.y) - factors.y * (inputs.sums.x + inputs.sums.y);
#else
    return dot(factors, halves - {{ format.zero_point }}.0 * inputs.sums);
#endif
}
#endfor

fn {{ name }}_dot(row: u32, group: u32, inputs: Inputs) -> f32 {
#call(part, own_row) in_its_part(parts)
    {{ part.name }}_packed_dot({{ part.name }}_fetch({{ own_row }}, group), group, inputs)
#endcall
}
#endmacro
