// The producer warps of the Hopper prefill kernel.
#pragma once
#include "attention/hopper/work.cuh"

struct Place { int page, row; };
constexpr Place NOWHERE = {-1, 0};  // outside the tensor, so that zeros arrive

// Where a tile's keys lie in the pages.
struct Paged {
  const Arguments& a;
  const Work& w;
  static constexpr int SOURCE = 0;

  __device__ bool seen(int key) const { return key < w.stop; }
  __device__ bool live(int key) const { return key >= w.live && key < w.length; }
  __device__ int page_size() const { return a.page_size; }
  __device__ Place place(u32 key) const {
    if (!a.table.data) return {0, int(w.table + key)};
    return {int(a.table[w.table + key / page_size()]), int(key % page_size())};
  }
};

// The same for the slots of its exact blocks.
struct Exact {
  const Arguments& a;
  const Work& w;
  static constexpr int SOURCE = 2;

  __device__ int key(int slot) const { return slot < first_slots(a) ? slot : slot - first_slots(a) + w.recent; }
  __device__ bool seen(int slot) const { return key(slot) < w.stop + int(a.latest); }
  __device__ bool live(int slot) const {
    const bool filler = slot >= a.first && slot < first_slots(a);
    return !filler && key(slot) > w.offset - a.window && key(slot) < w.length + int(a.latest);
  }
  __device__ int page_size() const { return a.exact_rows; }
  __device__ Place place(int slot) const {
    const u32 first = a.first;
    return {w.seat, int(slot < first ? slot : first + (key(slot) - first) % (page_size() - first))};
  }
};

// A block of keys (side 0) or values (side 1). A lane copies one box, if that lies in one page and is all live.
// Other boxes go row by row, with zeros for dead rows: a weight of 0 would not cancel a NaN among the values.
template <typename Keys, int BYTES>
__device__ void load_block(Keys keys, Shared& shared, int side, Tile<KEYS, BYTES>* stages, int first, u32 step) {
  constexpr int BOXES = KEYS / BOX, ROW_LANES = 32 / BOX;
  const Arguments& a = keys.a;
  const int lane = lane_id(), key = first + lane * BOX, source = Keys::SOURCE + side;
  const bool seen = lane < BOXES && keys.seen(key), live = seen && keys.live(key) && keys.live(key + BOX - 1);
  Place place = live ? keys.place(key) : NOWHERE;
  const bool broken = seen && (!live || place.row + BOX > keys.page_size());
  u32 broken_boxes = __reduce_add_sync(ALL_LANES, u32(broken) << lane);

  Mbarrier& filled = shared.block_rings[side].claim(step);
  auto& block = stages[step % STAGES];
  const Source& from = a.sources[source];
  const int column = keys.w.head * int(from.rows.head_stride / 2), bytes = (BOXES - __popc(broken_boxes)) * BOX * BYTES;
  if (lane < BOXES && !broken) copy_box(block.line(lane * BOX), a.boxes[source], filled, column, place.row, 0, 0, place.page);
  if (broken_boxes) {
    for (; broken_boxes; broken_boxes &= broken_boxes - 1) {
      const int row = __popc(broken_boxes - 1 & ~broken_boxes) * BOX + lane / ROW_LANES;
      const bool real = keys.live(first + row);
      if (real) place = keys.place(first + row);
      const u8* numbers = from.rows.at(place.row, keys.w.head) + place.page * from.page_stride;
      _Pragma("unroll 2") for (int byte = lane % ROW_LANES * 16; byte < BYTES; byte += 16 * ROW_LANES)
        if (real) copy_async(block.at(row, byte), numbers + byte);
        else *reinterpret_cast<uint4*>(block.at(row, byte)) = uint4{};
    }
    commit_copies(), await_copies<0>(), fence_async_proxy();
  }
  __syncwarp();
  if (lane == 0) filled.arrive_expecting(bytes);
}

template <typename Block>
__device__ void load_blocks(const Arguments& a, Shared& shared, const Work& w, int side, Block* stages, u32& step) {
  const u32 end = step + w.blocks;
  if constexpr (EXACT)
    for (int first = 0; first < w.lead; first += KEYS) load_block(Exact{a, w}, shared, side, stages, first, step++);
  for (int first = w.begin; step != end; first += KEYS) load_block(Paged{a, w}, shared, side, stages, first, step++);
}

// Takes the block's next tile only when the last one's keys are on their way, which keeps the blocks level.
__device__ inline void schedule_and_load_keys(const Arguments& a, Shared& shared) {
  Schedule schedule;
  for (u32 tile = 0, step = 0, number = blockIdx.x;; tile++) {
    const Work found = schedule.find(a, number);
    Work& w = shared.works[tile % WORK_STAGES];
    Mbarrier& filled = shared.work_ring.claim(tile);
    if (lane_id() == 0) w = found, filled.arrive();
    shared.work_ring.await(tile);
    if (!w.blocks) return;
    load_blocks(a, shared, w, 0, shared.keys, step);
    shared.work_ring.release_alone(tile);
    if (lane_id() == 0) number = gridDim.x + atomicAdd(a.tickets, 1u);
    number = __shfl_sync(ALL_LANES, number, 0);
  }
}

template <typename Job> __device__ void for_each_tile(Shared& shared, Job job) {
  for (u32 tile = 0;; tile++) {
    shared.work_ring.await(tile);
    const Work& w = shared.works[tile % WORK_STAGES];
    if (!w.blocks) return;
    job(w, tile);
    shared.work_ring.release_alone(tile);
  }
}

__device__ inline void load_values(const Arguments& a, Shared& shared) {
  u32 step = 0;
  for_each_tile(shared, [&](const Work& w, u32) { load_blocks(a, shared, w, 1, shared.values, step); });
}

// For 64 threads, four to a row. Rows past the request's end repeat its last.
__device__ inline void load_queries(const Arguments& a, Shared& shared) {
  for_each_tile(shared, [&](const Work& w, u32 tile) {
    _Pragma("unroll 1") for (int consumer = 0; consumer < CONSUMERS; consumer++) {
      Mbarrier& filled = shared.query_rings[consumer].claim(tile);
      _Pragma("unroll 2") for (int row = threadIdx.x % 64 / 4; row < 64; row += 16) {
        const int byte = threadIdx.x % 4 * 16;
        const u8* from = row_in(a.q, w, min(w.first_row + 64 * consumer + row, w.rows - 1)) + byte;
        UNROLL for (int i = 0; i < ROW_BYTES; i += 64)
          copy_async(shared.queries[consumer][tile % QUERY_STAGES].at(row, byte + i), from + i);
      }
      filled.arrive_after_copies();
    }
  });
}

