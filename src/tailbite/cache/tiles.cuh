// Tiles of 16 keys or values in shared memory, as they are stored, and their products on the tensor cores.
// codes.py defines the packed layout. g and t are a lane's row and column in ptx.cuh's picture of `mma`.
//
// GROUPS counts the groups of 32 values in a head (2, 4, 8 or 16). The includer defines BF16, the type of plain numbers.
//
// Masking two codes out of a word leaves two subnormal fp16 numbers, code * 2^(place - 24), and they go to the tensor
// core as they are. Scales are applied to a group's products, and the middle code is taken off by further products.
#pragma once
#include "runtime/warp.cuh"

constexpr int PLAIN = 16;  // any other format is a width of 2 to 8 bits
constexpr int TILE = 16;
constexpr float ROTATION_SCALE = 0.17677669529663687f;  // 32^-0.5

// One instruction, where a product of 64 bits takes three.
__device__ inline u64 times(u32 index, u32 stride) { return u64(index) * stride; }

// [pages, rows, heads, ...] with strides in bytes, below 2^32.
struct View {
  u8* data;
  i64 page_stride, row_stride, head_stride;
  __device__ u8* at(int page, int row, int head) const { return data + times(head, head_stride) + times(row, row_stride) + times(page, page_stride); }
};

struct Store { View data, scales; };
struct Offset { u32 own, common; };

// Rotates the group of which each lane has one value.
__device__ inline float rotate(float x) {
  UNROLL for (int m = 1; m < 32; m *= 2) x = __shfl_xor_sync(ALL_LANES, x, m) + (lane_id() & m ? -x : x);
  return x * ROTATION_SCALE;
}

template <int FORMAT, int GROUPS> struct Tile {
  static constexpr bool PACKED = FORMAT != PLAIN, BRAIN = BF16 && !PACKED;  // BRAIN: the operands are bf16
  static constexpr int MIDDLE = PACKED ? 1 << FORMAT - 1 : 1, ROW_BYTES = 4 * GROUPS * FORMAT;
  static constexpr float UNIT = PACKED ? 0x1p24f : 1;

  alignas(16) u8 rows[TILE][ROW_BYTES + 15 & -16 | 16];  // an odd number of 16 bytes spreads rows over the banks
  alignas(16) u16 scales[TILE][GROUPS];

  // Of the four pairs in a quarter of a group.
  __device__ static constexpr int place(int pair_index) { return FORMAT <= 4 ? pair_index % 2 * 4 : 0; }

  // Copies one head's tiles from pages whose rows lie so many bytes apart.
  template <bool VALUES, int STRIDE, int SCALE_STRIDE> class Reader {
    static constexpr u32 BYTES = ROW_BYTES % 16 ? 8 : 16, ACROSS = ROW_BYTES / BYTES;
    static constexpr u32 SCALE_BYTES = GROUPS < 4 ? 4 : GROUPS, SCALES_ACROSS = 2 * GROUPS / SCALE_BYTES;
    const Store& store;
    const u8 *data, *scale_data;  // what this lane reads first of page 0

    // Of this lane's piece, from `first` on. Split in a part for the lane and a constant one, which costs no instruction.
    __device__ static Offset offset(u32 first, u32 stride) {
      const u32 lane = lane_id(), piece = first + lane;
      if (stride == ROW_BYTES) return {lane * BYTES, first * BYTES};
      if (32 % ACROSS == 0) return {lane / ACROSS * stride + lane % ACROSS * BYTES, first / ACROSS * stride};
      return {0, piece / ACROSS * stride + piece % ACROSS * BYTES};
    }

    // Keeps it in registers. The compiler would rather work it out again for each tile.
    __device__ static const u8* held(const u8* pointer) { return reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, i64(pointer), lane_id())); }

   public:
    __device__ Reader(const Store& store, int head) : store(store), data(held(store.data.at(0, 0, head) + offset(0, STRIDE).own)) {
      const u32 row = lane_id() / SCALES_ACROSS, at = lane_id() % SCALES_ACROSS * SCALE_BYTES;
      scale_data = PACKED ? held(store.scales.at(0, 0, head) + (row * SCALE_STRIDE + at)) : nullptr;
    }

    // The whole warp starts to copy a tile of a page. Values that are not `live` come out as zeros, since 0 times NaN is not 0.
    template <typename Live> __device__ void fetch(Tile& tile, u32 page, u32 number, Live live) const {
      const u8* start = data + times(number, TILE * STRIDE) + times(page, store.data.page_stride);
      UNROLL for (u32 first = 0; first < TILE * ACROSS; first += 32) {
        const Offset to = offset(first, sizeof rows[0]);
        const bool wanted = PACKED || !VALUES || live(first / ACROSS + lane_id() / ACROSS);
        if (first + 32 <= TILE * ACROSS || first + lane_id() < TILE * ACROSS)
          copy_or_clear<BYTES>(tile.rows[0] + to.own + to.common, start + offset(first, STRIDE).common, wanted);
      }
      start = scale_data + times(number, TILE * SCALE_STRIDE) + times(page, store.scales.page_stride);
      if (const u32 row = lane_id() / SCALES_ACROSS; PACKED && (SCALES_ACROSS == 2 || row < TILE))
        copy_or_clear<SCALE_BYTES>(tile.scales[0] + lane_id() * SCALE_BYTES / 2, start, !VALUES || live(row));
    }
  };

  // What the middle code adds to a group's products. q[i] is pair i of quarter t of query g, over 2^place(i).
  __device__ static float2 offsets(const pair (&q)[4]) {
    constexpr pair LOW = MIDDLE * 0x10001 << place(0), HIGH = MIDDLE * 0x10001 << place(1);
    float c[4] = {};
    if (PACKED) mma(c, {LOW, LOW, HIGH, HIGH}, q[0], q[1]), mma(c, {LOW, LOW, HIGH, HIGH}, q[2], q[3]);
    return {c[0], c[1]};
  }

  // Eight queries, from rows of 16-bit numbers in shared memory. Registers have no room for the widest beside the sums,
  // so those are read again for each tile, and row g keeps only the offsets of groups g and g + 8.
  struct Queries {
    static constexpr bool HELD = GROUPS <= 8;
    pair held[HELD ? GROUPS : 1][4] = {};
    float2 offset[HELD ? GROUPS : 2] = {};
    const u8* row;

    // `from` is the row of query g. If there is none it must still be readable.
    __device__ void load(const u8* from, bool real) {
      row = from + 16 * (lane_id() % 4);
      UNROLL for (int group = 0; group < GROUPS; group++) {
        if (real || !HELD) load_words<4>(held[group * HELD], row + 64 * group);
        const float2 found = offsets(held[group * HELD]);
        if (HELD || lane_id() / 4 == group % 8) offset[HELD ? group : group / 8] = found;
      }
    }

    // Returns the group's offsets.
    __device__ float2 get(pair (&q)[4], int group) const {
      if constexpr (HELD) {
        UNROLL for (int i = 0; i < 4; i++) q[i] = held[group][i];
        return offset[group];
      }
      load_words<4>(q, row + 64 * group);
      const int keeper = group % 8 * 4 + lane_id() % 4;
      if (!PACKED) return {0, 0};
      return {__shfl_sync(ALL_LANES, offset[group / 8].x, keeper), __shfl_sync(ALL_LANES, offset[group / 8].y, keeper)};
    }
  };

  // Adds the products, over UNIT, of keys g and g + 8 with queries 2t and 2t + 1.
  __device__ void multiply(float (&products)[4], const Queries& queries) const {
    const int g = lane_id() / 4, t = lane_id() % 4;
    pair scale[2][GROUPS / 2];
    UNROLL for (int h = 0; h < 2 * PACKED; h++) load_words<GROUPS / 2>(scale[h], scales[g + 8 * h]);
    UNROLL for (int group = 0; group < GROUPS; group++) {
      pair k[2][4], q[4];
      UNROLL for (int h = 0; h < 2; h++) {
        const u32* words = reinterpret_cast<const u32*>(rows[g + 8 * h]);
        if constexpr (PACKED) unpack(k[h], group, t, FORMAT & 4 ? words[4 * group + t] : 0, [&](int i) { return words[i]; });
        else load_words<4>(k[h], words + 16 * group + 4 * t);
      }
      const float2 offset = queries.get(q, group);
      float c[4] = {-offset.x, -offset.y, -offset.x, -offset.y};
      UNROLL for (int i = 0; i < 4; i += 2)
        mma<BRAIN>(PACKED ? c : products, {k[0][i], k[1][i], k[0][i + 1], k[1][i + 1]}, q[i], q[i + 1]);
      UNROLL for (int i = 0; i < 4 * PACKED; i++) products[i] += c[i] * to_float(scale[i / 2][group / 2], group % 2);
    }
  }

  // A warp's weighted sums of values, for queries 2t and 2t + 1.
  struct Sums {
    float parts[GROUPS][2][4] = {};
    float middles[(GROUPS + 7) / 8][4] = {};  // column c of query g's two rows adds up to the scaled weights of group c

    __device__ void shrink(const float (&factor)[2]) {
      const int g = lane_id() / 4;
      const float even = __shfl_sync(ALL_LANES, factor[0], g / 2), odd = __shfl_sync(ALL_LANES, factor[1], g / 2);
      UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int part = 0; part < 2 * GROUPS; part++) parts[part / 2][part % 2][i] *= factor[i % 2];
        UNROLL for (int group = 0; group < GROUPS * PACKED; group += 8) middles[group / 8][i] *= g % 2 ? odd : even;
      }
    }

    // Calls take(query, channel, sum). Packed values stay rotated.
    template <typename Take> __device__ void each(Take take) const {
      const int g = lane_id() / 4, t = lane_id() % 4;
      UNROLL for (int group = 0; group < GROUPS; group++)
        UNROLL for (int query = 0; query < 2; query++) {
          const float own = middles[group / 8][group % 2] + middles[group / 8][2 + group % 2];
          const float middle = PACKED ? __shfl_sync(ALL_LANES, own, 4 * (2 * t + query) + group % 8 / 2) : 0;
          UNROLL for (int j = 0; j < 4; j++) {
            const float extra = FORMAT == 4 && j == 3 ? parts[group][1][query] : 0;  // see `add_to`
            const float sum = (parts[group][j / 2][j % 2 * 2 + query] - extra) * (UNIT / (MIDDLE << place(j))) - middle;
            take(2 * t + query, 32 * group + (PACKED ? g / 2 * 8 + 2 * j + g % 2 : 8 * j + g), sum);
          }
        }
    }
  };

  // weights[h] is of values 2t + 8h and the next for query g, times MIDDLE: that keeps a small scale's product normal.
  __device__ void add_to(Sums& sums, const pair (&weights)[2]) const {
    const int g = lane_id() / 4, t = lane_id() % 4;
    const u8* matrices = &rows[lane_id() % 8 + lane_id() / 16 * 8][lane_id() / 8 % 2 * 16];
    pair a[4] = {}, scale[2][GROUPS], scaled[4];
    UNROLL for (int h = 0; h < 2 * PACKED; h++) load_words<GROUPS>(scale[h], scales[2 * t + 8 * h]);
    UNROLL for (int group = 0; group < GROUPS; group++) {
      if constexpr (PACKED) {
        if (FORMAT & 4 && group % 2 == 0) load_transposed(a, matrices + 16 * group);
        pair v[2][4], *b = scaled + group % 2 * 2;
        UNROLL for (int h = 0; h < 2; h++) {
          const u32 *even = reinterpret_cast<const u32*>(rows[2 * t + 8 * h]), *odd = even + sizeof rows[0] / 4;
          unpack(v[h], group, g / 2, a[2 * h + group % 2], [&](int i) { return halves(even[i], odd[i], g % 2); });
          // To spare a shift, the last pair keeps the one before in its low bits. `each` takes that off the sums.
          if (FORMAT == 4) v[h][3] = __byte_perm(a[2 * h + group % 2], 0, 0x4341), v[h][2] = v[h][3] & 0x000f000f;
          b[h] = mul_pair(weights[h], halves(scale[h][group / 2], scale[h][GROUPS / 2 + group / 2], group % 2));
        }
        UNROLL for (int m = 0; m < 2; m++)
          mma(sums.parts[group][m], {v[0][2 * m], v[0][2 * m + 1], v[1][2 * m], v[1][2 * m + 1]}, b[0], b[1]);
        if (group % 2) mma(sums.middles[group / 8], scaled, g == group % 8 - 1 ? 0x3c003c00 : 0, g == group % 8 ? 0x3c003c00 : 0);
      } else {
        UNROLL for (int m = 0; m < 2; m++) {
          load_transposed(a, matrices + 64 * group + 32 * m);
          mma<BRAIN>(sums.parts[group][m], a, weights[0], weights[1]);
        }
      }
    }
  }

  // The whole warp stores a head. Lane l has value l of each group. Values may share the code of keys that are STEERED.
  template <bool STEERED = false> __device__ static void write(const Store& store, int page, int row, int head, const float* x, bool key = true) {
    u8* at = store.data.at(page, row, head);
    if constexpr (PACKED) {
      // Nothing is stored until all is ready, so that the groups' long chains of shuffles can run side by side.
      u32 planes[GROUPS][4];
      pair own_scale = 0;
      UNROLL for (int group = 0; group < GROUPS; group++) {
        const float value = rotate(x[group]), most = 65504.f / MIDDLE;
        // The sign goes below the magnitude, so that of two equal ones the negative wins, as in codes.encode.
        const u32 ranked = __reduce_max_sync(ALL_LANES, __float_as_uint(value) << 1 | __float_as_uint(value) >> 31);
        const float peak = __uint_as_float(ranked >> 1 | ranked << 31), step = __fdividef(-MIDDLE, peak);
        const float wanted = value * (fabsf(peak) > 1e-30f ? step : 0);
        const int level = STEERED ? steered(wanted, key) : nearest(wanted);
        const float scale = __fdividef(warp_sum(level * value), max(__reduce_add_sync(ALL_LANES, level * level), 1));
        const pair rounded = to_pair(fabsf(scale) > most ? copysignf(most, scale) : scale, 0);
        own_scale = lane_id() == group ? rounded : own_scale;
        UNROLL for (int i = 0; i < 4; i++)
          if (FORMAT & 1 << i) planes[group][i] = plane_word(1 << i, level + MIDDLE);
      }
      if (lane_id() < GROUPS) reinterpret_cast<u16*>(store.scales.at(page, row, head))[lane_id()] = own_scale;
      UNROLL for (int i = 0; i < 4; i++)
        UNROLL for (int group = 0; group < GROUPS; group++)
          if (FORMAT & 1 << i && lane_id() % (32 >> i) == 0) reinterpret_cast<u32*>(at)[word(1 << i, group) + lane_id() / (32 >> i)] = planes[group][i];
    } else {
      UNROLL for (int group = 0; group < GROUPS; group++) reinterpret_cast<u16*>(at)[32 * group + lane_id()] = to_pair<BF16>(x[group], 0);
    }
  }

 private:
  __device__ static constexpr int lowest(int width) { return FORMAT & -2 * width; }
  __device__ static constexpr int word(int width, int group) { return lowest(width) * GROUPS + group * width; }
  __device__ static u32 halves(u32 a, u32 b, bool high) { return __byte_perm(a, b, high ? 0x7632 : 0x5410); }
  __device__ static u32 select(u32 mask, u32 ones, u32 zeros) { return ones & mask | zeros & ~mask; }

  // The four pairs of a quarter of a group, given its word of the 4-bit plane and a way to read the others.
  template <typename Read> __device__ static void unpack(pair (&out)[4], int group, int quarter, u32 nibbles, Read read) {
    constexpr u32 CODES = ((1 << FORMAT) - 1) * 0x10001;
    if constexpr (FORMAT == 8) {
      UNROLL for (int i = 0; i < 4; i++) out[i] = __byte_perm(read(word(8, group) + 2 * quarter + i / 2), 0, i % 2 ? 0x4341 : 0x4240);
      return;
    }
    u32 narrow = FORMAT & 2 ? read(word(2, group) + quarter / 2) >> quarter % 2 * 2 : 0;
    if (FORMAT & 1) narrow = select(FORMAT & 2 ? 0x33333333 : 0, narrow, read(word(1, group)) >> quarter << (FORMAT & 2));
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 joined = FORMAT < 4 ? narrow : FORMAT == 4 ? nibbles : select(0x0f0f0f0f, nibbles >> i % 2 * 4, narrow << 4 - i % 2 * 4);
      out[i] = joined >> i / 2 * 8 & CODES << place(i);
    }
  }

  __device__ static int nearest(float wanted) { return max(min(__float2int_rn(wanted), MIDDLE - 1), -MIDDLE); }

  // See codes._steered. A branch on `key` would keep the groups from running side by side.
  __device__ static int steered(float wanted, bool key) {
    constexpr float MARGIN = 0x1p-10f;
    const float other = __shfl_xor_sync(ALL_LANES, wanted, 16);
    const float correlation = __fdividef(warp_sum(wanted * other), fmaxf(warp_sum(wanted * wanted), 1));
    const float aim = wanted + correlation * (other - nearest(other));
    const int level = nearest(wanted), moved = nearest(aim);
    const float saving = (moved - level) * (2 * aim - moved - level) + (lane_id() < 16 ? 0 : MARGIN);
    const bool wins = saving > __shfl_xor_sync(ALL_LANES, saving, 16);
    return key && wins ? moved : level;
  }

  // The word of a plane that has this lane's code.
  __device__ static u32 plane_word(int width, u32 code) {
    const int i = lane_id(), shift = width == 8 ? i / 2 % 2 * 8 : i / 2 % 4 * 4 + i / 8 * width % 4;  // codes.shifts
    u32 bits = (code >> lowest(width) & (1 << width) - 1) << shift + i % 2 * 16;
    UNROLL for (int m = 1; m < 32 / width; m *= 2) bits |= __shfl_xor_sync(ALL_LANES, bits, m);
    return bits;
  }
};
