{#
One grid, compiled in: name_level(index), name_cell(point, level) and, with a table, name_values(entry, first), which
gives up to four features. Include cells.slang, and import this `with context`.
#}
#macro grid_functions(name, piece, has_table)
#set grid = piece.part
[ForceInline] Level {{ name }}_level(uint index) {
    var found = Level(0.0, 0u, 1u, 0);
#for level in piece.levels
    if (index == {{ loop.index0 }}) {
        found = Level({{ level.scale }}, {{ level.start }}u, {{ level.size }}u, {{ level.stride }});
    }
#endfor
    return found;
}

[ForceInline] Cell {{ name }}_cell(uint point, Level level) {
    var cell = Cell(level, uint4(0), uint4(0), float4(0), float4(0), 0.0);
    var multiplier = uint(level.stride > 0);
#for axis in range(grid.dims)
    {
        let x = x_load(point * IN_DIMS + {{ grid.first + axis }});
        cell.nan_or_zero = select(is_nan(x), x, cell.nan_or_zero);
        let scaled = select(is_nan(x) || level.scale == 0.0, 0.0, x) * level.scale;
        let position = clamp(scaled, -{{ piece.farthest }}, {{ piece.farthest }}) + 0.5;
        let fraction = position - floor(position);
        let rate = select(abs(scaled) <= {{ piece.farthest }}, level.scale, 0.0);
        cell.lowest[{{ axis }}] = uint(int(floor(position)));
        cell.multipliers[{{ axis }}] = select(level.stride < 0, {{ piece.primes[axis] }}u, multiplier);
        multiplier *= uint(level.stride);
#if grid.interpolation == "smoothstep"
        cell.uppers[{{ axis }}] = fraction * fraction * (3.0 - 2.0 * fraction);
        cell.slopes[{{ axis }}] = rate * 6.0 * fraction * (1.0 - fraction);
#elif grid.interpolation == "linear"
        cell.uppers[{{ axis }}] = fraction;
        cell.slopes[{{ axis }}] = rate;
#endif
    }
#endfor
    return cell;
}

#if has_table
[ForceInline] float4 {{ name }}_values(uint entry, uint first) {
    let at = {{ piece.start }} + entry * {{ grid.features }} + first;
#if grid.features == 1
    return float4(table_load(at), 0.0, 0.0, 0.0);
#elif grid.features == 2
    return float4(table_load2(at, 2), 0.0, 0.0);
#else
    return table_load4(at, 4);
#endif
}
#endif
#endmacro
