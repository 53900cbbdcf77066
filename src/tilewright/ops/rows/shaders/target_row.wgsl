// The row of dst that the index at `position` names, or -1. A bad index gives -1 and flags the fault.
fn target_row(position: u32) -> i32 {
    var row = idx_load(position);
#if row_map
    if row >= 0 && u32(row) < params.map_size {
        row = row_map_load(u32(row));
    } else if row != -1 {
        row = -2;
    }
#endif
    if row >= 0 && u32(row) < params.table_rows {
        return row;
    }
    if row != -1 {
        flag_fault();
    }
    return -1;
}
