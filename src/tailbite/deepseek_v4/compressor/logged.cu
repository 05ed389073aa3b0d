// The compressor on a state that lags behind, so that tokens can be taken back: see recurrent/log.py.
//
// `compress_logged` makes the new entries and changes neither the state nor the log. `settle` then moves both on.
#include "deepseek_v4/compressor/compress.cu"

struct Logged {
  Compression c;
  float* records;  // for each row of the state [undo, values and then gates]: token j has row j % undo
  i64 seat_stride, token_stride, undo;
  int* settled;  // the tokens that each row of the state has taken in
  i64 settled_stride;
};

// One request, as this thread's channels see it.
struct Request {
  const Logged& a;
  Span span;
  i64 seat;
  int settled;

  __device__ Request(const Logged& a, int number, i64 row, i64 stop) : a(a) {
    const i64 length = a.c.lengths[number];
    seat = a.c.state_rows.data ? a.c.state_rows[number] : number;
    if (row < 0 || stop <= row || stop > a.c.tokens || length < stop - row || length > MAX_LENGTH) seat = -1;
    span = {row, int(length - (stop - row)), int(length)};
    settled = is_idle() ? 0 : max(min(a.settled[seat * a.settled_stride], span.begin), max(span.begin - int(a.undo), 0));
  }

  __device__ bool is_idle() const { return seat < 0 || seat >= a.c.state_count; }
  __device__ float* saved(int entry) const {
    return a.c.state + (seat * SERIES + entry % SERIES) * 3 * SIZE + threadIdx.x * CHANNELS;
  }
  __device__ float* record(int position) const {
    return a.records + seat * a.seat_stride + position % int(a.undo) * a.token_stride + threadIdx.x * CHANNELS;
  }

  // The members of an entry that come before `stop`: from the state, then from the log, and then from the call.
  __device__ Softmax pooled(int entry, int stop) const {
    const int origin = (entry + 1 - SERIES) * RATIO;
    if (max(origin, 0) >= span.begin) return pool(a.c, {span.row, span.begin, stop}, entry, nullptr);
    Softmax s;
    const float* from = saved(entry);
    if (max(origin, 0) >= settled) s.clear();
    else s.load(from);
    for (int position = max(origin, settled); position < min(stop, origin + SERIES * RATIO); position++) {
      const int member = position - origin, column = member / RATIO * SIZE;
      if (position >= span.begin) {
        take<1>(a.c, s, member, span.row + position - span.begin);
        continue;
      }
      float values[CHANNELS], gates[CHANNELS], bias[CHANNELS];
      load_four(values, record(position) + column), load_four(gates, record(position) + SERIES * SIZE + column);
      load_four(bias, a.c.bias + member % RATIO * SERIES * SIZE + column + threadIdx.x * CHANNELS);
      UNROLL for (int c = 0; c < CHANNELS; c++) s.add(c, gates[c] + bias[c], values[c]);
    }
    return s;
  }
};

__device__ inline i64 first_row(const Compression& c, int request) {
  return c.starts.data ? c.starts[request] : request * i64(u32(c.tokens) / u32(c.requests));
}

// The grid is that of `compress`.
extern "C" __global__ void __launch_bounds__(THREADS) compress_logged(const __grid_constant__ Logged a) {
  const auto first_block = [&](int r) { return first_row(a.c, r) / RATIO + i64(r) * SERIES; };
  const int number = last_starting_by(blockIdx.x, a.c.requests, first_block);
  const Request request(a, number, first_row(a.c, number), first_row(a.c, number + 1));
  const i64 worker = blockIdx.x - first_block(number), entry = request.span.begin / RATIO + worker;
  if (request.is_idle() || worker < 0 || entry >= request.span.end / RATIO) return;
  finish(a.c, request.pooled(entry, request.span.end), entry, a.c.pool.find(a.c.table, number, entry));
}

// Grid (requests). Of the state and the records, a thread writes only what no other reads.
extern "C" __global__ void __launch_bounds__(THREADS) settle(const __grid_constant__ Logged a) {
  const Request request(a, blockIdx.x, first_row(a.c, blockIdx.x), first_row(a.c, blockIdx.x + 1));
  if (request.is_idle()) return;
  const Span span = request.span;
  const int settled = max(request.settled, span.end - int(a.undo));
  for (int entry = settled / RATIO; entry < settled / RATIO + SERIES; entry++) request.pooled(entry, settled).store(request.saved(entry));
  for (int position = max(settled, span.begin); position < span.end; position++)
    UNROLL for (int part = 0; part < 2 * SERIES; part++) {
      const i64 row = span.row + position - span.begin;
      const u8* from = part < SERIES ? a.c.values + row * a.c.value_stride : a.c.gates + row * a.c.gate_stride;
      Floats<CHANNELS> given;
      given.load(from + (part % SERIES * SIZE + threadIdx.x * CHANNELS) * ITEM_BYTES);
      store_four(request.record(position) + part * SIZE, {given[0], given[1], given[2], given[3]});
    }
  __syncthreads();
  if (threadIdx.x == 0) a.settled[request.seat * a.settled_stride] = settled;
}
