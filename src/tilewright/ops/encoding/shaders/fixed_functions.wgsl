{#
One part with no parameters, compiled in, by the formulas of reference.py. `name(point, index)` is that feature's
value, and then its derivative by the column that it reads, or by all three for a harmonic. Include math.wgsl.
#}
#macro fixed_function(name, piece)
#set part = piece.part
fn {{ name }}(point: u32, index: u32) -> vec4f {
#if piece.kind == "padding"
    return vec4f({{ part.value | float }}, 0.0, 0.0, 0.0);
#elif piece.kind == "harmonics"
#for table, values in piece.recurrences
    var {{ table | lower }} = array<f32, {{ values | length }}>({{ values | join(", ") }});
#endfor
    let at = point * IN_DIMS + {{ part.first }}u;
    let direction = 2.0 * vec3f(x_load(at), x_load(at + 1u), x_load(at + 2u)) - 1.0;
    let band = u32(sqrt(f32(index) + 0.5));
    let centre = band * band + band;
    let order = max(index, centre) - min(index, centre);
    var around = vec2f(1.0, 0.0);
    var around_slope = vec2f();
    for (var step = 1u; step <= order; step++) {
        around_slope = f32(step) * around;
        around = direction.x * around + direction.y * vec2f(-around.y, around.x);
    }
    // Each with its derivative.
    var legendre = vec2f(sectorals[order], 0.0);
    var before = vec2f();
    for (var step = order + 1u; step <= band; step++) {
        let term = step * (step - 1u) / 2u + order;
        let next = rises[term] * (direction.z * legendre + vec2f(0.0, legendre.x)) - falls[term] * before;
        before = legendre;
        legendre = next;
    }
    let real = vec3f(around.x, around_slope.x, -around_slope.y);
    let own = select(real, vec3f(around.y, around_slope.yx), index < centre);
    return vec4f(legendre.x * own.x, 2.0 * legendre.x * own.yz, 2.0 * legendre.y * own.x);
#else
#set each = part.width // part.dims
    let x = x_load(point * IN_DIMS + {{ part.first }}u + index / {{ each }}u);
    let lane = index % {{ each }}u;
#if piece.kind == "frequency"
    let frequency = f32(1u << (lane / 2u));
    let turns = x * (0.5 * frequency);
    let wave = sin_cos((turns - round(turns)) * 6.283185307179586);
    let result = select(vec2f(wave.y, -wave.x), wave, lane % 2u == 0u) * vec2f(1.0, frequency * 3.141592653589793);
#elif piece.kind == "triangle"
    let frequency = f32(1u << lane);
    let turns = x * (0.5 * frequency) + 0.25 * f32(lane);
    let centred = turns - floor(turns) - 0.5;
    let result = vec2f(4.0 * abs(centred) - 1.0, select(2.0, -2.0, centred < 0.0) * frequency);
#elif piece.kind == "one_blob"
    // By edge of the bin, summed over the kernel's three copies.
    var mass = vec2f();
    var density = vec2f();
    for (var copy = -1; copy <= 1; copy++) {
        let edges = vec2f(vec2i(i32(lane) + copy * {{ each }}) + vec2i(0, 1));
        let u = clamp(edges - x * {{ each }}.0, vec2f(-1.0), vec2f(1.0));
        let square = u * u;
        mass += u * (15.0 / 16.0 + square * (-5.0 / 8.0 + square * (3.0 / 16.0)));
        density += 15.0 / 16.0 * (1.0 - square) * (1.0 - square);
    }
    let result = select(vec2f(mass.y - mass.x, (density.x - density.y) * {{ each }}.0), vec2f(x), is_nan(x));
#else
    let result = vec2f(x * {{ part.scale | float }} + {{ part.offset | float }}, {{ part.scale | float }});
#endif
    return vec4f(result, 0.0, 0.0);
#endif
}
#endmacro
