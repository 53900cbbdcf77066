// Merges each pair of sorted blocks of `params.size` keys. A thread finds its key's place by searching the other block.

fn run(group: u32, thread: u32) {
    let position = group * THREADS + thread;
    if position >= params.count {
        return;
    }
    let key = keys_load(position);
    let block = position / params.size;
    let start = min((block ^ 1u) * params.size, params.count);
    var low = start;
    var high = start + min(params.size, params.count - start);
    while low < high {
        let middle = low + (high - low) / 2u;
        let other_key = keys_load(middle);
        // Ties go to the left block, which keeps the sort stable.
        if other_key < key || (other_key == key && block % 2u == 1u) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    let place = position - block % 2u * params.size + (low - start);
    merged_keys_store(place, key);
    merged_order_store(place, order_load(position));
}
