{#
One grid, compiled in: name_level(index), name_cell(point, level) and, with a table, name_values(entry, first), which
gives up to four features. Include cells.wgsl, and import this `with context`.
#}
#macro grid_functions(name, piece, has_table)
#set grid = piece.part
fn {{ name }}_level(index: u32) -> Level {
    var found = Level(0.0, 0u, 1u, 0);
#for level in piece.levels
    if index == {{ loop.index0 }}u {
        found = Level({{ level.scale }}, {{ level.start }}u, {{ level.size }}u, {{ level.stride }});
    }
#endfor
    return found;
}

fn {{ name }}_cell(point: u32, level: Level) -> Cell {
    var cell = Cell();
    cell.level = level;
    var multiplier = u32(level.stride > 0);
#for axis in range(grid.dims)
    {
        let x = x_load(point * IN_DIMS + {{ grid.first + axis }}u);
        cell.nan_or_zero = select(cell.nan_or_zero, x, is_nan(x));
        let scaled = select(x, 0.0, is_nan(x) || level.scale == 0.0) * level.scale;
        let position = clamp(scaled, -{{ piece.farthest }}, {{ piece.farthest }}) + 0.5;
        let fraction = position - floor(position);
        let rate = select(0.0, level.scale, abs(scaled) <= {{ piece.farthest }});
        cell.lowest[{{ axis }}] = bitcast<u32>(i32(floor(position)));
        cell.multipliers[{{ axis }}] = select(multiplier, {{ piece.primes[axis] }}u, level.stride < 0);
        multiplier *= bitcast<u32>(level.stride);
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
fn {{ name }}_values(entry: u32, first: u32) -> vec4f {
    let at = {{ piece.start }}u + entry * {{ grid.features }}u + first;
#if grid.features == 1
    return vec4f(table_load(at), 0.0, 0.0, 0.0);
#elif grid.features == 2 and table.aligned
    let pair = table_load4(at & ~3u, 4u);
    return vec4f(select(pair.xy, pair.zw, (at & 2u) != 0u), 0.0, 0.0);
#else
    return table_load4(at, {{ grid.features }}u);
#endif
}
#endif
#endmacro
