{#
One part with no parameters, compiled in, by the formulas of reference.py. `name(point, index)` is that feature's
value, and then its derivative by the column that it reads, or by all three for a harmonic. Include turns.slang.
#}
#macro fixed_function(name, piece)
#set part = piece.part
float4 {{ name }}(uint point, uint index) {
#if piece.kind == "padding"
    return float4({{ part.value | float }}, 0.0, 0.0, 0.0);
#elif piece.kind == "harmonics"
#for table, values in piece.recurrences
    const float {{ table | lower }}[{{ values | length }}] = { {{ values | join(", ") }} };
#endfor
    let at = point * IN_DIMS + {{ part.first }};
    let direction = 2.0 * float3(x_load(at), x_load(at + 1), x_load(at + 2)) - 1.0;
    let band = uint(sqrt(float(index) + 0.5));
    let centre = band * band + band;
    let order = max(index, centre) - min(index, centre);
    var around = float2(1.0, 0.0);
    var around_slope = float2(0.0);
    for (uint step = 1; step <= order; step++) {
        around_slope = float(step) * around;
        around = direction.x * around + direction.y * float2(-around.y, around.x);
    }
    // Each with its derivative.
    var legendre = float2(sectorals[order], 0.0);
    var before = float2(0.0);
    for (uint step = order + 1; step <= band; step++) {
        let term = step * (step - 1) / 2 + order;
        let next = rises[term] * (direction.z * legendre + float2(0.0, legendre.x)) - falls[term] * before;
        before = legendre;
        legendre = next;
    }
    let own = index < centre ? float3(around.y, around_slope.yx) : float3(around.x, around_slope.x, -around_slope.y);
    return float4(legendre.x * own.x, 2.0 * legendre.x * own.yz, 2.0 * legendre.y * own.x);
#else
#set each = part.width // part.dims
    let x = x_load(point * IN_DIMS + {{ part.first }} + index / {{ each }});
    let lane = index % {{ each }};
#if piece.kind == "frequency"
    let frequency = float(1u << (lane / 2));
    let wave = sin_cos_of_turns(x * (0.5 * frequency));
    let result = (lane % 2 == 0 ? wave : float2(wave.y, -wave.x)) * float2(1.0, frequency * 3.141592653589793);
#elif piece.kind == "triangle"
    let frequency = float(1u << lane);
    let turns = x * (0.5 * frequency) + 0.25 * float(lane);
    let centred = turns - floor(turns) - 0.5;
    let result = float2(4.0 * abs(centred) - 1.0, (centred < 0.0 ? -2.0 : 2.0) * frequency);
#elif piece.kind == "one_blob"
    // By edge of the bin, summed over the kernel's three copies.
    var mass = float2(0.0);
    var density = float2(0.0);
    for (int copy = -1; copy <= 1; copy++) {
        let u = clamp(float2(int(lane) + copy * {{ each }} + int2(0, 1)) - x * {{ each }}.0, -1.0, 1.0);
        let square = u * u;
        mass += u * (15.0 / 16.0 + square * (-5.0 / 8.0 + square * (3.0 / 16.0)));
        density += 15.0 / 16.0 * (1.0 - square) * (1.0 - square);
    }
    let result = is_nan(x) ? float2(x) : float2(mass.y - mass.x, (density.x - density.y) * {{ each }}.0);
#else
    let result = float2(x * {{ part.scale | float }} + {{ part.offset | float }}, {{ part.scale | float }});
#endif
    return float4(result, 0.0, 0.0);
#endif
}
#endmacro
