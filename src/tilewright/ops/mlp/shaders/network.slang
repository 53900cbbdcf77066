// What the forward and backward kernels share. For each layer, with tiles counted along its outputs and inputs:
//   weight<layer>(out_tile, in_tile), transposed<layer>(in_tile, out_tile)   the packed weights
//   bias<layer>(out_tile)                                                    the accumulator's initial value
//   activated<layer>(sums, out_tile)                                         its result
#from "tiles.slang" import each_element, elementwise with context
#from "ops/activation/shaders/formulas.slang" import helpers, VALUES
#include "matrices.slang"
{{ helpers() }}

[ForceInline] Right packed_tile(uint tile) { return load_packed((half*)packed_at(tile * (TILE * TILE / 2))); }

// Padding must stay 0: an infinite input makes it NaN, which would reach every output of the next layer.
[ForceInline] Sums without_padding(Sums tile, uint columns) {
    let own = own_places();
    var kept = tile;
#call(element) each_element()
        kept{{ element }} = uint(own{{ element }}) % TILE < columns ? tile{{ element }} : 0.0;
#endcall
    return kept;
}

#for layer in LAYERS
#set index = loop.index0
[ForceInline] Right weight{{ index }}(uint out_tile, uint in_tile) {
    return packed_tile({{ layer.first_tile }} + out_tile * {{ layer.in_tiles }} + in_tile);
}

[ForceInline] Right transposed{{ index }}(uint in_tile, uint out_tile) {
    return packed_tile({{ layer.first_transposed }} + in_tile * {{ layer.out_tiles }} + out_tile);
}

[ForceInline] Sums bias{{ index }}(uint out_tile) {
#if layer.first_bias is none
    return filled_sums(0);
#else
    return load_sums((float*)packed_at({{ layer.first_bias }} + out_tile * TILE), 0);
#endif
}

{{ elementwise("activation%d" % index, VALUES[layer.activation]) }}

[ForceInline] Sums activated{{ index }}(Sums sums, uint out_tile) {
    var tile = {{ "sums" if layer.activation is none else "activation%d(sums)" % index }};
#if not loop.last and layer.outputs % TRAITS.tile
    if (out_tile == {{ layer.out_tiles - 1 }}) tile = without_padding(tile, {{ layer.outputs % TRAITS.tile }});
#endif
    return tile;
}
#endfor

// Eight inputs of a row, or zeros past its end. Rows past the last repeat it, and so are finite wherever it is.
[ForceInline] uint4 input_unit(uint row, uint unit) {
#set width = LAYERS[0].inputs
    if (unit * 8 >= {{ width }}) return uint4(0);
    return x_load_halves(min(row, params.rows - 1) * {{ width }} + unit * 8, {{ width }} - unit * 8);
}
