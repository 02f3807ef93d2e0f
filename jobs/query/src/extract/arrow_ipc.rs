//! Arrow's own formats. A file (Feather) lists its batches in a footer, and is divided at those.
//! A stream has no such list, and is read by one vertex.

use std::{ops::Range, sync::Arc};

use arrow::{
    array::RecordBatch,
    buffer::Buffer,
    datatypes::{DataType, FieldRef, Schema},
    ipc::{
        self, Block,
        convert::try_fb_to_schema,
        reader::{FileDecoder, StreamDecoder, StreamReader, read_footer_length},
    },
};
use bytes::{Bytes, BytesMut};
use futures::{
    StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};

use super::{File, Pieces, Portion, Reader, text::Decoded};
use crate::Error;

const FILE_MAGIC: &[u8] = b"ARROW1";
const STREAM_MAGIC: &[u8] = b"\xff\xff\xff\xff";
/// The footer's length, and the magic again.
const TAIL_BYTES: u64 = 10;
const MAX_SCHEMA_BYTES: u64 = 16 << 20;
const MAX_BATCH_BYTES: u64 = 1 << 30;

pub fn is_arrow(front: &[u8]) -> bool {
    front.starts_with(FILE_MAGIC) || front.starts_with(STREAM_MAGIC)
}

pub struct ArrowFile {
    file: Arc<File>,
    /// `None` for a stream.
    footer: Option<Range<u64>>,
    dictionaries: Vec<Range<u64>>,
    batches: Vec<Range<u64>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Batches {
    pieces: Pieces,
    /// Where the footer lies, and which of its batches to read. `None` for all of a stream.
    listed: Option<(Range<u64>, Range<usize>)>,
}

fn garbled() -> Error {
    Error::Failed("it is no whole Arrow file or stream: is it cut short?".into())
}

fn range_of(block: &Block) -> Result<Range<u64>, Error> {
    let parts = [block.offset(), block.metaDataLength().into(), block.bodyLength()];
    let [Ok(start), Ok(head), Ok(body)] = parts.map(u64::try_from) else { return Err(garbled()) };
    match head + body {
        ..=MAX_BATCH_BYTES => Ok(start..start + head + body),
        _ => Err(too_large()),
    }
}

fn too_large() -> Error {
    Error::Failed("one of its batches is larger than 1 GiB".into())
}

/// A compressed buffer begins with its length, and Arrow inflates it to that, however long.
fn check_inflation(message: ipc::Message<'_>, body: &[u8]) -> Result<(), Error> {
    let dictionary = message.header_as_dictionary_batch().and_then(|it| it.data());
    let batch = message.header_as_record_batch().or(dictionary);
    let buffers = batch.filter(|it| it.compression().is_some()).and_then(|it| it.buffers());
    let mut total = 0_u64;
    for buffer in buffers.iter().flatten().filter(|it| it.length() != 0) {
        let length = body.get(buffer.offset() as usize..).and_then(<[u8]>::first_chunk);
        // It is -1 for a buffer that was left as it is.
        let length = u64::try_from(i64::from_le_bytes(*length.ok_or_else(garbled)?));
        total = total.saturating_add(length.unwrap_or(buffer.length() as u64));
    }
    if total > MAX_BATCH_BYTES { Err(too_large()) } else { Ok(()) }
}

/// The bytes of a file's `block`, once they are safe to decode.
fn checked(block: &Block, bytes: Bytes) -> Result<Buffer, Error> {
    let head = bytes.strip_prefix(STREAM_MAGIC).unwrap_or(&bytes[..]).get(4..);
    let message = head.and_then(|it| ipc::root_as_message(it).ok()).ok_or_else(garbled)?;
    check_inflation(message, bytes.get(block.metaDataLength() as usize..).ok_or_else(garbled)?)?;
    Ok(bytes.into())
}

/// The length of a stream's next message, once it is whole and safe to decode.
fn next_length(bytes: &[u8]) -> Result<Option<usize>, Error> {
    let rest = bytes.strip_prefix(STREAM_MAGIC).unwrap_or(bytes);
    let Some((length, rest)) = rest.split_first_chunk() else { return Ok(None) };
    let length = match u64::from(u32::from_le_bytes(*length)) {
        0 => return Ok(Some(bytes.len() - rest.len())),
        length @ 1..=MAX_SCHEMA_BYTES => length as usize,
        _ => return Err(garbled()),
    };
    let Some((head, rest)) = rest.split_at_checked(length) else { return Ok(None) };
    let message = ipc::root_as_message(head).map_err(|_| garbled())?;
    let length = u64::try_from(message.bodyLength()).map_err(|_| garbled())?;
    if length > MAX_BATCH_BYTES {
        return Err(too_large());
    }
    let Some((body, rest)) = rest.split_at_checked(length as usize) else { return Ok(None) };
    check_inflation(message, body)?;
    Ok(Some(bytes.len() - rest.len()))
}

/// The schema, the dictionaries and the batches, with a decoder for them.
fn parse_footer(bytes: &[u8]) -> Result<(Schema, Vec<Block>, Vec<Block>, FileDecoder), Error> {
    let footer = ipc::root_as_footer(bytes).map_err(|_| garbled())?;
    let schema = try_fb_to_schema(footer.schema().ok_or_else(garbled)?)?;
    let [dictionaries, batches] = [footer.dictionaries(), footer.recordBatches()]
        .map(|it| it.iter().flatten().copied().collect());
    Ok((schema.clone(), dictionaries, batches, FileDecoder::new(schema.into(), footer.version())))
}

/// Each file has dictionaries of its own, so they are undone.
fn without_dictionaries(schema: &Schema) -> Schema {
    let plain = |field: &FieldRef| match field.data_type() {
        DataType::Dictionary(_, values) => {
            Arc::new((**field).clone().with_data_type((**values).clone()))
        }
        _ => field.clone(),
    };
    Schema::new(schema.fields().iter().map(plain).collect::<Vec<_>>())
}

impl ArrowFile {
    pub async fn open(file: Arc<File>, front: &[u8]) -> Result<(Self, Schema), Error> {
        if let Some(length) = front.strip_prefix(STREAM_MAGIC).and_then(<[u8]>::first_chunk) {
            let length =
                Some(u64::from(u32::from_le_bytes(*length))).filter(|it| *it <= MAX_SCHEMA_BYTES);
            let front = file.front(length.ok_or_else(garbled)? + 8).await?;
            let schema = StreamReader::try_new(&front[..], None)?.schema();
            let stream = Self { file, footer: None, dictionaries: Vec::new(), batches: Vec::new() };
            return Ok((stream, without_dictionaries(&schema)));
        }
        let end = file.bytes().checked_sub(TAIL_BYTES).ok_or_else(garbled)?;
        let tail = file.read_whole(end..end + TAIL_BYTES).await?;
        let length =
            tail.first_chunk().and_then(|tail| read_footer_length(*tail).ok()).map(|it| it as u64);
        let footer =
            end - length.filter(|it| *it <= end.min(MAX_SCHEMA_BYTES)).ok_or_else(garbled)?..end;
        let (schema, dictionaries, batches, _) =
            parse_footer(&file.read_whole(footer.clone()).await?)?;
        let ranges =
            |blocks: Vec<Block>| blocks.iter().map(range_of).collect::<Result<Vec<_>, _>>();
        let (dictionaries, batches) = (ranges(dictionaries)?, ranges(batches)?);
        if dictionaries.iter().chain(&batches).any(|range| range.end > end) {
            return Err(garbled());
        }
        Ok((
            Self { file, footer: Some(footer), dictionaries, batches },
            without_dictionaries(&schema),
        ))
    }

    pub fn portions(&self) -> Vec<Portion<Batches>> {
        let file = &self.file;
        let Some(footer) = &self.footer else {
            let work = Batches { pieces: file.pieces_of(&file.range()), listed: None };
            return vec![Portion {
                holders: file.holders_of(&file.range()),
                bytes: file.bytes(),
                work,
            }];
        };
        let begins_in = |range: &Range<u64>| file.pieces_of(&(range.start..range.start + 1));
        let mut first = 0;
        let portion = |run: &[Range<u64>]| {
            let ranges = run.iter().chain(&self.dictionaries).chain([footer]);
            let mut pieces: Pieces = ranges.flat_map(|range| file.pieces_of(range)).collect();
            pieces.sort_by_key(|(offset, _)| *offset);
            pieces.dedup();
            first += run.len();
            let work = Batches { pieces, listed: Some((footer.clone(), first - run.len()..first)) };
            Portion {
                holders: file.holders_of(&run[0]),
                bytes: run.iter().map(|it| it.end - it.start).sum(),
                work,
            }
        };
        self.batches.chunk_by(|a, b| begins_in(a) == begins_in(b)).map(portion).collect()
    }
}

impl Batches {
    /// `projection` holds positions among the file's columns.
    pub fn batches(
        self,
        projection: Vec<usize>,
        reader: Reader,
    ) -> BoxStream<'static, Result<Decoded, Error>> {
        let batches = match self.listed {
            Some((footer, numbers)) => {
                listed(reader, self.pieces, footer, numbers).try_flatten_stream().boxed()
            }
            None => streamed(reader.read(self.pieces, 0..u64::MAX)),
        };
        let project = move |batch: Result<RecordBatch, Error>| {
            let batch = batch?.project(&projection)?;
            Ok((batch.columns().to_vec(), batch.num_rows()).into())
        };
        batches.map(project).boxed()
    }
}

async fn listed(
    reader: Reader,
    pieces: Pieces,
    footer: Range<u64>,
    numbers: Range<usize>,
) -> Result<BoxStream<'static, Result<RecordBatch, Error>>, Error> {
    let read = move |range| reader.read_whole(pieces.clone(), range);
    let (_, dictionaries, blocks, mut decoder) = parse_footer(&read(footer).await?)?;
    for block in dictionaries {
        decoder.read_dictionary(&block, &checked(&block, read(range_of(&block)?).await?)?)?;
    }
    let fetch = move |block: Block| {
        let reading = range_of(&block).map(&read);
        async move { Ok::<_, Error>((block, reading?.await?)) }
    };
    let fetched = stream::iter(blocks.get(numbers).ok_or_else(garbled)?.to_vec()).then(fetch);
    let decode = move |fetched: Result<(Block, Bytes), Error>| {
        let (block, bytes) = fetched?;
        decoder.read_record_batch(&block, &checked(&block, bytes)?)?.ok_or_else(garbled)
    };
    Ok(fetched.map(decode).boxed())
}

fn streamed(
    chunks: BoxStream<'static, Result<Bytes, Error>>,
) -> BoxStream<'static, Result<RecordBatch, Error>> {
    let start = (chunks, StreamDecoder::new(), BytesMut::new());
    let batches = stream::try_unfold(start, |(mut chunks, mut decoder, mut rest)| async {
        loop {
            while let Some(length) = next_length(&rest)? {
                let mut message = Buffer::from(rest.split_to(length).freeze());
                if let Some(batch) = decoder.decode(&mut message)? {
                    return Ok(Some((batch, (chunks, decoder, rest))));
                }
            }
            match chunks.try_next().await? {
                Some(chunk) => rest.extend_from_slice(&chunk),
                None if rest.is_empty() => return Ok(None),
                None => return Err(garbled()),
            }
        }
    });
    batches.boxed()
}
