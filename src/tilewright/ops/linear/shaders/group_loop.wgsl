{#
The main loop of a quantised GEMV: linear's, and the experts'. Import it `with context`, beside partial_sums.wgsl.

A workgroup is QUADS teams. A TEAM of threads lies along K, a group of 32 each, and takes four rows of the weight. While
those load, the workgroup stages the next CHUNK groups of its BLOCK_M rows of x, eight values a thread, in PASSES.

A layer's shaders must fit in the GPU's instruction cache together, so the loop stays rolled, and has one copy of
everything. No load is carried from one step to the next: NVIDIA's compiler would copy its registers, and so wait for it.

Call `definitions(parts)` once. `group_loop(name, parts, size, bound)` then defines `name(thread)`, which adds to `sums`
and `squares`. `size` is K, and `bound` a param that equals it. The shader defines

  name_inputs(row, k) -> Eight     eight inputs of one of the workgroup's rows
  name_place(n, group) -> Place    where this team's row n has a group. Without STRADDLES, all four are in one part
#}
#from "quant/shaders/dot.wgsl" import group_dot
#set PLANES = 4 if IN_BYTES else 8

#macro definitions(parts)
struct Eight {
    values: Floats8,
    // Before any gain.
    squares: f32,
}

var<private> sums: array<vec4f, BLOCK_M>;
var<private> squares: array<f32, BLOCK_M>;

#if parts
{{ group_dot(parts, IN_BYTES) }}

struct Place {
    // Any index past the last part's skips the group.
    part: u32,
    row: u32,
    group: u32,
    factor: f32,
}

// A group's `values`, then its sums, unit and squares. Padded against bank conflicts.
var<workgroup> staged: array<array<array<vec4u, {{ CHUNK + (8 // PLANES - CHUNK) % 8 }}>, {{ PLANES + 1 }}>, BLOCK_M>;

fn staged_inputs(row: u32, slot: u32) -> Inputs {
    let facts = bitcast<vec4f>(staged[row][{{ PLANES }}][slot]);
    return Inputs(array({% for plane in range(PLANES) %}staged[row][{{ plane }}][slot], {% endfor %}), facts.xy, facts.z, facts.w);
}

fn measure(task: u32, eight: Eight) {
    partials[task] = vec4f(largest8(eight.values), dot(eight.values[0] + eight.values[1], vec4f(1.0)), eight.squares, 0.0);
}

fn stage(task: u32, values: Floats8) {
    let row = task / (4u * CHUNK);
    let slot = task / 4u % CHUNK;
    let octets = transpose(mat4x4f({% for octet in range(4) %}partials[task / 4u * 4u + {{ octet }}u], {% endfor %}));
    let halves = octets[1].xz + octets[1].yw;
#if IN_BYTES
    // The margin leaves room for the 128 that `as_bytes` adds.
    let scale = float16_scale(1.005 * max4(octets[0]));
    staged[row][task % 4u][slot] = vec4u(as_bytes(values[0], scale), as_bytes(values[1], scale));
    let is_finite = (bitcast<u32>(halves.x + halves.y) & 0x7f800000u) != 0x7f800000u;
    let unit = select(hidden_nan_bits(), bitcast<u32>(inverse_power_of_two(scale)), is_finite);
#else
    staged[row][task % 4u * 2u][slot] = bitcast<vec4u>(values[0]);
    staged[row][task % 4u * 2u + 1u][slot] = bitcast<vec4u>(values[1]);
    let unit = 0u;
#endif
    if task % 4u == 0u {
        staged[row][{{ PLANES }}][slot] = vec4u(bitcast<vec2u>(halves), unit, bitcast<u32>(dot(octets[2], vec4f(1.0))));
    }
}
#endif
#endmacro

{# `caller(part, rows)` for the rows of this team that lie in each part. #}
#macro each_part(parts)
#for rows in range(4) | batch(1 if STRADDLES else 4)
#for part in parts
        {{ "else " if not loop.first }}if is_inside && place{{ rows[0] }}.part == {{ loop.index0 }}u {
{{ caller(part, rows) }}
        }
#endfor
#endfor
#endmacro

#macro group_loop(name, parts, size, bound)
#set TASKS = 4 * BLOCK_M * CHUNK
fn {{ name }}(thread: u32) {
    if thread == 0u {
        fill_code_values();
    }
    for (var start = 0u; 32u * start < {{ bound if size > 32 * TEAM else "1u" }}; start += TEAM) {
        let group = start + thread % TEAM;
        // A param, or the compiler would sink each load to its use.
        let is_inside = 32u * group < {{ bound }};
#for n in range(4)
        let place{{ n }} = {{ name }}_place({{ n }}u, min(group, {{ [size // 32 - 1, 0] | max }}u));
        var packed{{ n }} = Packed();
#endfor
#call(part, rows) each_part(parts)
#for n in rows
            packed{{ n }} = {{ part.name }}_fetch(place{{ n }}.row - {{ part.first_row }}u, place{{ n }}.group);
#endfor
#endcall
        if start % CHUNK == 0u {
#for pass in range(PASSES)
            let task{{ pass }} = thread + {{ pass * THREADS }}u;
            let eight{{ pass }} = {{ name }}_inputs(task{{ pass }} / (4u * CHUNK) % BLOCK_M, min(32u * start + task{{ pass }} % (4u * CHUNK) * 8u, {{ [size - 8, 0] | max }}u));
#endfor
#for pass in range(PASSES)
            measure(task{{ pass }}, eight{{ pass }});
#endfor
            workgroupBarrier();
#for pass in range(PASSES)
            if task{{ pass }} < {{ TASKS }}u {
                stage(task{{ pass }}, eight{{ pass }}.values);
            }
#endfor
            workgroupBarrier();
        }
#call(part, rows) each_part(parts)
#for row in range(BLOCK_M)
            let inputs{{ row }} = staged_inputs({{ row }}u, group % CHUNK);
#if rows[0] == 0
            squares[{{ row }}] += inputs{{ row }}.squares;
#endif
#for n in rows
            sums[{{ row }}][{{ n }}] += place{{ n }}.factor * {{ part.name }}_dot(packed{{ n }}, place{{ n }}.group, inputs{{ row }});
#endfor
#endfor
#endcall
    }
}
#endmacro
