// Applies the table of quant/repack.py. A thread makes one word.

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    if index < params.count {
        let word = index % params.row_words;
        var result = 0u;
        for (var window = 0u; window < params.windows; window++) {
            let mask = table_load((2u + 2u * window) * params.row_words + word);
            if mask != 0u {
                let start = table_load((1u + 2u * window) * params.row_words + word) + index / params.row_words * params.row_bits;
                let at = start >> 5u;
                let shift = start & 31u;
                // A word outside the array gives only bits that the mask drops.
                let low = blocks_load(max(at, 1u) - 1u);
                let high = blocks_load(min(at, params.block_words - 1u));
                result |= ((low >> shift) | ((high << 1u) << (31u - shift))) & mask;
            }
        }
        words_store(index, result ^ table_load(word));
    }
}
