/* libnvcuvid.so.1: one whole picture per packet, no display delay, one size per decoder. */
#include "stand_in.h"

#include <ffnvcodec/dynlink_nvcuvid.h>

#define INVALID ((CUresult)1)
#define CAPACITY (2048 * 2048 * 3 / 2)

typedef struct { CUVIDPARSERPARAMS params; int width, height; uint8_t *nv12; } Parser;

/* The wrapper maps a frame from inside the parser's callbacks. */
static _Thread_local Parser *current_parser;

DEFINE_STUB(cuvidCtxLockCreate)
DEFINE_STUB(cuvidCtxLockDestroy)
DEFINE_STUB(cuvidCtxLock)
DEFINE_STUB(cuvidCtxUnlock)
DEFINE_STUB(cuvidDecodePicture)
DEFINE_STUB(cuvidDestroyDecoder)
DEFINE_STUB(cuvidReconfigureDecoder)

/* The wrapper looks these up and never calls them. */
DEFINE_STUB(cuvidCreateVideoSource)
DEFINE_STUB(cuvidCreateVideoSourceW)
DEFINE_STUB(cuvidDestroyVideoSource)
DEFINE_STUB(cuvidGetSourceAudioFormat)
DEFINE_STUB(cuvidGetSourceVideoFormat)
DEFINE_STUB(cuvidGetVideoSourceState)
DEFINE_STUB(cuvidSetVideoSourceState)

CUresult cuvidGetDecoderCaps(CUVIDDECODECAPS *caps) {
    caps->nNumNVDECs = controls.decoder_count;
    caps->bIsSupported = controls.decoder_count > 0;
    caps->nOutputFormatMask = 1 << cudaVideoSurfaceFormat_NV12;
    caps->nMinWidth = caps->nMinHeight = 144;
    caps->nMaxWidth = caps->nMaxHeight = 4096;
    caps->nMaxMBCount = 65536;
    return CUDA_SUCCESS;
}

CUresult cuvidCreateDecoder(CUvideodecoder *decoder, CUVIDDECODECREATEINFO *info) {
    REQUIRE(info->ulWidth >= 144 && info->ulHeight >= 144, INVALID);
    REQUIRE(info->ulTargetWidth == info->ulWidth && info->ulTargetHeight == info->ulHeight,
            INVALID);
    *decoder = (CUvideodecoder)0xD0;
    return CUDA_SUCCESS;
}

CUresult cuvidGetDecodeStatus(CUvideodecoder decoder, int index, CUVIDGETDECODESTATUS *status) {
    status->decodeStatus = cuvidDecodeStatus_Success;
    return CUDA_SUCCESS;
}

CUresult cuvidMapVideoFrame64(CUvideodecoder decoder, int index, unsigned long long *pointer,
                              unsigned *pitch, CUVIDPROCPARAMS *params) {
    *pointer = (unsigned long long)current_parser->nv12;
    *pitch = current_parser->width;
    return CUDA_SUCCESS;
}

CUresult cuvidUnmapVideoFrame64(CUvideodecoder decoder, unsigned long long pointer) {
    return CUDA_SUCCESS;
}

CUresult cuvidCreateVideoParser(CUvideoparser *handle, CUVIDPARSERPARAMS *params) {
    REQUIRE(params->ulMaxDisplayDelay == 0, INVALID);
    Parser *parser = *handle = calloc(1, sizeof(Parser));
    parser->params = *params;
    parser->nv12 = malloc(CAPACITY);
    controls.live_decoder_count++;
    return CUDA_SUCCESS;
}

CUresult cuvidDestroyVideoParser(CUvideoparser parser) {
    free(((Parser *)parser)->nv12);
    free(parser);
    controls.live_decoder_count--;
    return CUDA_SUCCESS;
}

static void report_format(Parser *parser) {
    CUVIDEOFORMAT format = {
        .codec = parser->params.CodecType,
        .frame_rate = {30, 1},
        .progressive_sequence = 1,
        .min_num_decode_surfaces = 4,
        .coded_width = parser->width,
        .coded_height = parser->height,
        .display_area = {0, 0, parser->width, parser->height},
        .chroma_format = cudaVideoChromaFormat_420,
    };
    parser->params.pfnSequenceCallback(parser->params.pUserData, &format);
}

CUresult cuvidParseVideoData(CUvideoparser handle, CUVIDSOURCEDATAPACKET *packet) {
    Parser *parser = current_parser = handle;
    CUVIDPARSERPARAMS *params = &parser->params;
    int width, height;
    if (!packet->payload_size) return CUDA_SUCCESS;
    REQUIRE(packet->flags & CUVID_PKT_ENDOFPICTURE, INVALID);
    /* Like the real parser, skip what is not a picture. */
    if (!controls.decode(params->CodecType == cudaVideoCodec_HEVC, packet->payload,
                         packet->payload_size, &width, &height, parser->nv12, CAPACITY))
        return CUDA_SUCCESS;

    if (parser->width) {
        REQUIRE(width == parser->width && height == parser->height, INVALID);
    } else {
        parser->width = width;
        parser->height = height;
        report_format(parser);
    }
    CUVIDPICPARAMS picture = {0};
    CUVIDPARSERDISPINFO display = {.progressive_frame = 1, .timestamp = packet->timestamp};
    params->pfnDecodePicture(params->pUserData, &picture);
    if (params->pfnDisplayPicture) params->pfnDisplayPicture(params->pUserData, &display);
    __atomic_fetch_add(&controls.frames_decoded, 1, __ATOMIC_RELAXED);
    return CUDA_SUCCESS;
}
