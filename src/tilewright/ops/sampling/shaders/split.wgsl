{#
Runs its body for each `column` and `key` that a thread takes in its workgroup's split of a row, which is SPLIT_SIZE wide.
#}
#macro each_key()
    let split_end = min((group % SPLITS + 1u) * SPLIT_SIZE, VOCAB);
    for (var start = group % SPLITS * SPLIT_SIZE + 4u * thread; start < split_end; start += 4u * THREADS) {
        let values = logits_load4(group / SPLITS * VOCAB + start, VOCAB - start);
#for lane in range(4)
        if start + {{ lane }}u < VOCAB {
            let column = start + {{ lane }}u;
            let key = key_of(values[{{ lane }}]);
            {{ caller() }}
        }
#endfor
    }
#endmacro
