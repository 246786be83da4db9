// Resizes and normalises a batch of pictures of any sizes: one thread per pixel of the model's input.
// The macros come from gpu.py. The arithmetic follows OpenCV (linear) and Pillow (antialiased).

// Steps are in bytes, as NumPy's strides are, so they also express EXIF turns and grey pictures.
struct Picture {
    const unsigned char* pixels;
    long long width, height, x_step, y_step, channel_step;
    long long resized_width, resized_height, left, top;
};

__device__ float filter(float distance) {
    float d = fabsf(distance);
    if (!BICUBIC) return fmaxf(1 - d, 0);
    return d < 1 ? (1.5f * d - 2.5f) * d * d + 1 : d < 2 ? ((2.5f - 0.5f * d) * d - 4) * d + 2 : 0;
}

__device__ float to_level(float value) { return fminf(fmaxf(floorf(value + 0.5f), 0), 255); }

// The source pixels along one axis that make up one resized pixel.
struct Taps {
    int first, count;
    float offset, spacing;

    __device__ Taps(long long position, long long size, long long resized) {
        // The whole part of the centre stays an integer: a float cannot hold both parts in a large picture.
        long long numerator = (2 * position + 1) * size, whole = numerator / (2 * resized);
        float part = (float)(numerator - whole * 2 * resized) / (2 * resized);
        float stretch = ANTIALIAS ? fmaxf((float)size / resized, 1) : 1, reach = stretch * (BICUBIC ? 2 : 1);
        first = max((int)whole + (int)floorf(part - reach + 0.5f), 0);
        count = min((int)whole + (int)floorf(part + reach + 0.5f), (int)size) - first;
        offset = (int)(first - whole) + 0.5f - part;
        spacing = 1 / stretch;
    }

    __device__ float weight(int tap) const { return filter((tap + offset) * spacing); }
};

__device__ void sample(const Picture& picture, long long x, long long y, float bgr[3]) {
    Taps across(x, picture.width, picture.resized_width), down(y, picture.height, picture.resized_height);
    float sum[3] = {}, total = 0;
    for (int j = 0; j < down.count; j++) {
        const unsigned char* pixel = picture.pixels + (down.first + j) * picture.y_step + across.first * picture.x_step;
        float line[3] = {}, line_total = 0;
        for (int i = 0; i < across.count; i++, pixel += picture.x_step) {
            float weight = across.weight(i);
            for (int c = 0; c < 3; c++) line[c] += weight * pixel[c * picture.channel_step];
            line_total += weight;
        }
        float weight = down.weight(j);
        for (int c = 0; c < 3; c++) {
            float value = line[c] / line_total;
            sum[c] += weight * (ANTIALIAS ? to_level(value) : value);  // Pillow rounds between its two passes
        }
        total += weight;
    }
    for (int c = 0; c < 3; c++) bgr[c] = to_level(sum[c] / total);
}

// WORD is an integer as wide as the input's type: `levels` already holds every normalised value.
extern "C" __global__ void resize(const Picture* pictures, const WORD* levels, WORD* batch) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= WIDTH * HEIGHT) return;
    const Picture picture = pictures[blockIdx.y];
    long long x = at % WIDTH - picture.left, y = at / WIDTH - picture.top;

    float bgr[3] = {FILL, FILL, FILL};
    if (picture.pixels && x >= 0 && y >= 0 && x < picture.resized_width && y < picture.resized_height)
        sample(picture, x, y, bgr);
    if (CHANNELS == 1) bgr[0] = bgr[2] = to_level(0.114f * bgr[0] + 0.587f * bgr[1] + 0.299f * bgr[2]);

    WORD* row = batch + (long long)blockIdx.y * CHANNELS * WIDTH * HEIGHT;
    for (int c = 0; c < CHANNELS; c++)
        row[PLANAR ? c * WIDTH * HEIGHT + at : at * CHANNELS + c] = levels[c * 256 + (int)bgr[RGB ? 2 - c : c]];
}
