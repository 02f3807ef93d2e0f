//! A statement's parameters. They are kept as they came, and checked each time that they are read,
//! since a handle comes from the client too.

use arrow::{
    array::{ArrayData, RecordBatch},
    ipc::root_as_message,
};
use arrow_flight::{
    FlightData, decode::FlightRecordBatchStream, sql::server::PeekableFlightDataStream,
};
use bytes::Bytes;
use futures::{TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::invalid;

const MAX_BYTES: usize = 1 << 20;
const MAX_ROWS: usize = 1000;
/// NULLs take no bytes, however many a list has.
const MAX_VALUES: usize = 100_000;

/// The header and the body of each of Arrow's messages.
#[derive(Default, Serialize, Deserialize)]
pub struct Parameters(Vec<(Bytes, Bytes)>);

fn too_many() -> Status {
    invalid(format!("parameters are at most {MAX_ROWS} rows, {MAX_VALUES} values and 1 MiB"))
}

/// A few such bytes could unpack to any size.
fn is_compressed(header: &[u8]) -> bool {
    let batch = root_as_message(header).ok().and_then(|it| {
        it.header_as_record_batch().or(it.header_as_dictionary_batch().and_then(|it| it.data()))
    });
    batch.is_some_and(|batch| batch.compression().is_some())
}

fn values(array: &ArrayData) -> usize {
    array.child_data().iter().map(values).fold(array.len(), usize::saturating_add)
}

impl Parameters {
    pub async fn receive(mut messages: PeekableFlightDataStream) -> Result<Self, Status> {
        let (mut kept, mut bytes) = (Vec::new(), 0);
        while let Some(FlightData { data_header, data_body, .. }) = messages.try_next().await? {
            bytes += 1 + data_header.len() + data_body.len();
            if bytes > MAX_BYTES {
                return Err(too_many());
            }
            // The message that names the statement may have nothing else.
            kept.extend((!data_header.is_empty()).then_some((data_header, data_body)));
        }
        Ok(Self(kept))
    }

    /// Each as a batch of its own.
    pub async fn rows(&self) -> Result<Vec<RecordBatch>, Status> {
        if self.0.iter().any(|(header, _)| is_compressed(header)) {
            return Err(invalid("parameters cannot be compressed"));
        }
        let message = |(data_header, data_body)| {
            Ok(FlightData { data_header, data_body, ..Default::default() })
        };
        let mut batches = FlightRecordBatchStream::new_from_flight_data(stream::iter(
            self.0.clone().into_iter().map(message),
        ));
        let (mut rows, mut count) = (Vec::new(), 0);
        while let Some(batch) = batches.try_next().await.map_err(invalid)? {
            count = batch
                .columns()
                .iter()
                .map(|it| values(&it.to_data()))
                .fold(count, usize::saturating_add);
            if count > MAX_VALUES || batch.num_rows() > MAX_ROWS - rows.len() {
                return Err(too_many());
            }
            rows.extend((0..batch.num_rows()).map(|row| batch.slice(row, 1)));
        }
        Ok(rows)
    }
}
