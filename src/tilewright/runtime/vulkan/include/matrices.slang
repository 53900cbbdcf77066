// Square tiles of TILE×TILE on the tensor cores: float16 operands, Left and Right, and float32 Sums. A subgroup holds
// a tile, and all its lanes make each call here together. Where the device's own matrices are not square, a tile has
// several parts.
//
// A kernel has the constant STAGE_UNITS, and calls `prepare_matrices` first. `stage` is its workgroup memory, in
// units of eight float16, and `at` and `stride` count those. An odd stride keeps rows in different banks.
#set m, n, k = TRAITS.matrix
#set tile = TRAITS.tile

static const uint TILE = {{ tile }};
static const uint TILE_UNITS = TILE / 8;
static const linalg.CoopMatMatrixLayout BY_ROWS = linalg.CoopMatMatrixLayout.RowMajor;
static const linalg.CoopMatMatrixLayout BY_COLUMNS = linalg.CoopMatMatrixLayout.ColumnMajor;

groupshared uint4 stage[STAGE_UNITS];
// Which lane holds which element is the driver's secret. A tile loaded from here tells each lane where its own lie.
groupshared float places[TILE * TILE];

#macro each_part(rows, columns)
#for row in range(0, tile, rows)
#for column in range(0, tile, columns)
    {{ caller("part_%d_%d" % (row, column), row, column) | trim }}
#endfor
#endfor
#endmacro

#for name, scalar, rows, columns, use in (
    ("Left", "half", m, k, "A"), ("Right", "half", k, n, "B"),
    ("Sums", "float", m, n, "Accumulator"), ("Rounded", "half", m, n, "Accumulator"))
typealias {{ name }}Part = linalg.CoopMat<
    {{ scalar }}, MemoryScope.Subgroup, {{ rows }}, {{ columns }}, linalg.CoopMatMatrixUse.Matrix{{ use }}>;
#if name != "Rounded"

struct {{ name }} {
#call(part, row, column) each_part(rows, columns)
    {{ name }}Part {{ part }};
#endcall
}

[ForceInline] {{ name }} filled_{{ name | lower }}({{ scalar }} value) {
    {{ name }} tile;
#call(part, row, column) each_part(rows, columns)
    tile.{{ part }} = {{ name }}Part(value);
#endcall
    return tile;
}

#for suffix in (("",) if name == "Sums" else ("", "_transposed"))
[ForceInline] {{ name }} staged_{{ name | lower }}{{ suffix }}(uint at, uint stride) {
    {{ name }} tile;
#call(part, row, column) each_part(rows, columns)
#set line, along = (column, row) if suffix else (row, column)
#set order = "BY_COLUMNS" if suffix else "BY_ROWS"
#set loaded = "Load<%s>(stage, at + %d * stride + %d, stride)" % (order, line, along // 8)
    tile.{{ part }} = {{ "SumsPart(RoundedPart.%s)" % loaded if name == "Sums" else "%sPart.%s" % (name, loaded) }};
#endcall
    return tile;
}
#endfor
#endif
#endfor

// Rounds to float16.
[ForceInline] void stage_sums(Sums tile, uint at, uint stride) {
#call(part, row, column) each_part(m, n)
    RoundedPart(tile.{{ part }}).Store<BY_ROWS>(stage, at + {{ row }} * stride + {{ column // 8 }}, stride);
#endcall
}

[ForceInline] void multiply_add(inout Sums sums, Left left, Right right) {
#call(part, row, column) each_part(m, n)
#for inner in range(0, tile, k)
    sums.{{ part }} = linalg.coopMatMulAdd<float, false>(
        left.part_{{ row }}_{{ inner }}, right.part_{{ inner }}_{{ column }}, sums.{{ part }});
#endfor
#endcall
}

[ForceInline] Sums own_places() {
    Sums tile;
#call(part, row, column) each_part(m, n)
    tile.{{ part }} = SumsPart.Load<BY_ROWS>(places, {{ row * tile + column }}, TILE);
#endcall
    return tile;
}

// Tiles in device memory. `stride` counts elements, and a row starts at a multiple of 16 bytes.
#for scalar, held in (("float", "SumsPart"), ("half", "RoundedPart"))
[ForceInline] Sums load_sums({{ scalar }}* first, uint stride) {
    Sums tile;
#call(part, row, column) each_part(m, n)
    tile.{{ part }} = SumsPart({{ held }}.Load<BY_ROWS>(first, {{ row }} * stride + {{ column }}, stride));
#endcall
    return tile;
}

[ForceInline] void store_sums(Sums tile, {{ scalar }}* first, uint stride) {
#call(part, row, column) each_part(m, n)
    {{ held }}(tile.{{ part }}).Store<BY_ROWS>(first, {{ row }} * stride + {{ column }}, stride);
#endcall
}
#endfor

// A packed Right is TILE² consecutive float16. Where each lane holds eight of them, they lie lane by lane, so that
// a tile is one 16-byte load. Only the driver knows whether it does, and it drops the branch that is not taken.
#set by_lane = m == n == k == tile and tile * tile == 8 * TRAITS.lanes
[ForceInline] Right load_packed(half* first) {
    var tile = filled_right(0.0h);
#if by_lane
    if (RightPart.GetLength() == 8) {
        let unit = loadAligned<16>((uint4*)first + WaveGetLaneIndex());
        [ForceUnroll] for (int i = 0; i < 4; i++) {
            let pair = bit_cast<half2>(unit[i]);
            tile.part_0_0[2 * i] = pair.x;
            tile.part_0_0[2 * i + 1] = pair.y;
        }
        return tile;
    }
#endif
#call(part, row, column) each_part(k, n)
    tile.{{ part }} = RightPart.Load<BY_COLUMNS>(first, {{ column * tile + row }}, TILE);
#endcall
    return tile;
}

[ForceInline] void store_packed(Right tile, half* first) {
#if by_lane
    if (RightPart.GetLength() == 8) {
        uint4 unit;
        [ForceUnroll] for (int i = 0; i < 4; i++) {
            unit[i] = bit_cast<uint>(half2(tile.part_0_0[2 * i], tile.part_0_0[2 * i + 1]));
        }
        storeAligned<16>((uint4*)first + WaveGetLaneIndex(), unit);
        return;
    }
#endif
#call(part, row, column) each_part(k, n)
    tile.{{ part }}.Store<BY_COLUMNS>(first, {{ column * tile + row }}, TILE);
#endcall
}

uint subgroup_index() {
    return spirv_asm { OpCapability GroupNonUniform; result:$$uint = OpLoad builtin(SubgroupId:uint) };
}

// False if the driver chose another subgroup size than it reports. The host then raises at its next read.
bool prepare_matrices(uint thread) {
    if (WaveGetLaneCount() != LANES) {
        *(uint*)params.lanes_flag = WaveGetLaneCount();
        return false;
    }
    for (uint place = thread; place < TILE * TILE; place += THREADS) places[place] = float(place);
    GroupMemoryBarrierWithGroupSync();
    return true;
}
