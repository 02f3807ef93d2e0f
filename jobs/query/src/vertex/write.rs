//! Writing one part of an output. The parts are laid end to end when the job commits.

use std::{sync::Arc, time::Duration};

use arrow::datatypes::SchemaRef;
use dunlin_dag::{Context, Pick};
use dunlin_placement::{Cut, Payload};
use futures::{StreamExt, TryStreamExt};

use crate::{Error, Format, host::Host, ipc, output::Outputter};

pub async fn part(
    context: &Arc<Context>,
    schema: SchemaRef,
    outputter: Outputter,
    host: &Arc<Host>,
) -> Result<Payload, Error> {
    if outputter == Outputter::Format(Format::Parquet) {
        return super::parquet::part(context, schema, &[]).await;
    }
    let mut upload = context.upload(outputter.cut())?;
    let encoder = outputter.encoder(schema, host)?;
    let mut encoder = if context.number() == 0 { encoder } else { encoder.without_header() };
    let mut batches = ipc::batches(context.receive(0, Pick::All)).boxed();
    while let Some(batch) = batches.try_next().await? {
        context.count(batch.num_rows() as u64, Duration::ZERO);
        upload.write(&encoder.write(&batch)?).await?;
    }
    upload.write(&encoder.finish()?).await?;
    Ok(upload.finish().await?)
}

/// See [`Code::Keep`](super::Code::Keep).
pub async fn messages(context: &Arc<Context>) -> Result<Payload, Error> {
    let (mut upload, mut messages) =
        (context.upload(Cut::Anywhere)?, context.receive(0, Pick::All));
    while let Some(message) = messages.try_next().await? {
        upload.write(&(message.len() as u32).to_le_bytes()).await?;
        upload.write(&message).await?;
    }
    Ok(upload.finish().await?)
}
