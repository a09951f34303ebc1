// What lies between the products of a decoding step. All arithmetic is float32.
//
// llama_step.py defines the model's sizes: HIDDEN, INTERMEDIATE, KEY_HEADS, GROUP (the query heads of one key head) and
// DEPTH. It also defines the types Cached, of keys and values, and Value, of what the products take and give.

#include <math.h>
#include <stdint.h>

typedef uint16_t bfloat16;  // the upper half of a float32
typedef float float32;
typedef union { float real; uint32_t bits; } Word;

static inline float widened(bfloat16 x) { return (Word){.bits = (uint32_t)x << 16}.real; }

static inline bfloat16 rounded(float x) {  // to the nearest, and ties to even
    uint32_t bits = (Word){.real = x}.bits;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define READ(place) (sizeof(place) == 2 ? widened(place) : (place))
#define WRITE(place, x) ((place) = sizeof(place) == 2 ? rounded(x) : (x))

// e^x = 2^n e^r, with |r| at most ln(2) / 2. Unlike libm's, a compiler can vectorize it. Below -60 it gives 0.
static inline float exponential(float x) {
    float bounded = x < -60 ? -60 : x > 60 ? 60 : x;
    int n = (int)(bounded * 1.44269504f + 127.5f) - 127;
    float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < -60 ? 0 : series * (Word){.bits = (uint32_t)(n + 127) << 23}.real;
}

// x += change, and then normed = w x / sqrt(mean(x²) + ε).
void add_and_norm(float *hidden, const Value *change, const float *weight, Value *normed, int tokens, float epsilon) {
    for (int token = 0; token < tokens; token++, hidden += HIDDEN, change += HIDDEN, normed += HIDDEN) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int i = 0; i < HIDDEN; i++) {
            hidden[i] += READ(change[i]);
            squares += hidden[i] * hidden[i];
        }
        float scale = 1 / sqrtf(squares / HIDDEN + epsilon);
#pragma omp simd
        for (int i = 0; i < HIDDEN; i++) WRITE(normed[i], hidden[i] * scale * weight[i]);
    }
}

// silu(gate) · up. A token's gate comes first, and then its up.
void swiglu(const Value *both, Value *gated, int tokens) {
    for (int token = 0; token < tokens; token++, both += 2 * INTERMEDIATE, gated += INTERMEDIATE) {
#pragma omp simd
        for (int i = 0; i < INTERMEDIATE; i++) {
            float gate = READ(both[i]), product = gate / (1 + exponential(-gate)) * READ(both[INTERMEDIATE + i]);
            WRITE(gated[i], product);
        }
    }
}

// The rotary embedding: a head's halves (a, b) become (a cos - b sin, b cos + a sin).
static inline void rotate(const Value *head, const float *cosines, const float *sines, float *turned) {
#pragma omp simd
    for (int i = 0; i < DEPTH / 2; i++) {
        float a = READ(head[i]), b = READ(head[DEPTH / 2 + i]);
        turned[i] = a * cosines[i] - b * sines[i];
        turned[DEPTH / 2 + i] = b * cosines[i] + a * sines[i];
    }
}

// softmax(q Kᵀ / sqrt(DEPTH)) V over the visible columns. The queries of one key head read each column together.
static void attend_group(
    float queries[GROUP][DEPTH], const Cached *keys, const Cached *values, const uint8_t *visible, int columns,
    Value *out
) {
    float scores[GROUP][columns], totals[GROUP], sums[GROUP][DEPTH] = {0};
    for (int column = 0; column < columns; column++) {
        const Cached *key = keys + column * DEPTH;
        for (int i = 0; i < DEPTH; i += 64 / sizeof(Cached)) {
            __builtin_prefetch(key + 16 * DEPTH + i);
            __builtin_prefetch(values + column * DEPTH + i, 0, 2);
        }
        for (int head = 0; head < GROUP; head++) {
            float score = 0;
#pragma omp simd reduction(+ : score)
            for (int i = 0; i < DEPTH; i++) score += queries[head][i] * READ(key[i]);
            scores[head][column] = visible[column] ? score * (1 / sqrtf(DEPTH)) : -INFINITY;
        }
    }
    for (int head = 0; head < GROUP; head++) {
        float *own = scores[head], most = -INFINITY, total = 0;
#pragma omp simd reduction(max : most)
        for (int column = 0; column < columns; column++) most = own[column] > most ? own[column] : most;
#pragma omp simd reduction(+ : total)
        for (int column = 0; column < columns; column++) total += own[column] = exponential(own[column] - most);
        totals[head] = total;
    }
    for (int column = 0; column < columns; column++)
        for (int head = 0; head < GROUP; head++)
#pragma omp simd
            for (int i = 0; i < DEPTH; i++) sums[head][i] += scores[head][column] * READ(values[column * DEPTH + i]);
    for (int head = 0; head < GROUP; head++)
        for (int i = 0; i < DEPTH; i++) WRITE(out[head * DEPTH + i], sums[head][i] / totals[head]);
}

// Each row has `width` tokens, whose keys and values become the last of its `columns`. A token's heads are its queries,
// its keys and its values. `keys` and `values` are [row, key head, room, DEPTH], and `visible` is [row, column].
void attend(
    const Value *heads, const float *cosines, const float *sines, Cached *keys, Cached *values, const uint8_t *visible,
    Value *attended, int rows, int width, int columns, int room, int threads
) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < rows * KEY_HEADS; task++) {
        int64_t row = task / KEY_HEADS, head = task % KEY_HEADS;
        Cached *own_keys = keys + task * room * DEPTH, *own_values = values + task * room * DEPTH;
        for (int place = 0; place < width; place++) {
            int64_t token = row * width + place, column = columns - width + place;
            const Value *own = heads + token * (GROUP + 2) * KEY_HEADS * DEPTH;
            const Value *key = own + (GROUP * KEY_HEADS + head) * DEPTH, *value = key + KEY_HEADS * DEPTH;
            const float *cosine = cosines + token * DEPTH, *sine = sines + token * DEPTH;
            float queries[GROUP][DEPTH], turned[DEPTH];
            for (int n = 0; n < GROUP; n++) rotate(own + (head * GROUP + n) * DEPTH, cosine, sine, queries[n]);
            rotate(key, cosine, sine, turned);
            for (int i = 0; i < DEPTH; i++) {
                WRITE(own_keys[column * DEPTH + i], turned[i]);
                WRITE(own_values[column * DEPTH + i], READ(value[i]));
            }
            Value *out = attended + (token * KEY_HEADS + head) * GROUP * DEPTH;
            attend_group(queries, own_keys, own_values, visible + row * columns, column + 1, out);
        }
    }
}
